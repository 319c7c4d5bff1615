#!/usr/bin/env bash
# GRPO with verl on GSM8K. The arguments are Hydra overrides, and win over those here.
set -euo pipefail

data=/shared/data/gsm8k
if [[ " $*" != *" data.train_files="* && ! -e $data/train.parquet ]]; then
    python3 "$(dirname "$0")/gsm8k.py" $data
fi

settings=(
    algorithm.adv_estimator=grpo
    data.train_files=$data/train.parquet
    data.val_files=$data/test.parquet
    data.train_batch_size=256
    data.max_prompt_length=512
    data.max_response_length=1024
    data.seed=1 # every arm of a benchmark gets the same prompts
    actor_rollout_ref.model.path=Qwen/Qwen3-4B
    actor_rollout_ref.actor.strategy=fsdp2
    actor_rollout_ref.actor.optim.lr=1e-6
    actor_rollout_ref.actor.ppo_mini_batch_size=64
    actor_rollout_ref.actor.use_dynamic_bsz=True
    actor_rollout_ref.rollout.name=vllm
    actor_rollout_ref.rollout.n=8
    actor_rollout_ref.rollout.tensor_model_parallel_size=1
    actor_rollout_ref.rollout.gpu_memory_utilization=0.6
    actor_rollout_ref.rollout.disable_log_stats=False # llm-d reads each replica's queue from its metrics
    'trainer.logger=[console]'
    trainer.nnodes=1
    trainer.n_gpus_per_node=8
    trainer.total_epochs=1
    trainer.val_before_train=False
    trainer.save_freq=20
    'trainer.default_local_dir=/shared/checkpoints/${trainer.experiment_name}'
)
exec python3 -m verl.trainer.main_ppo "${settings[@]}" "$@"
