// The layout of the page, for one run or for two side by side.
const FIGURES = [
  ["seconds", "Time", seconds], ["samples", "Samples", count], ["rate", "Tokens a second", count],
  ["hits", "Cache hits", percent], ["migrations", "Migrations", count], ["reward", "Mean reward", rounded],
  ["length", "Mean length", count], ["truncated", "Truncated", percent], ["noSignal", "Groups with no signal", percent],
  ["staleness", "Max staleness", count], ["errors", "Errors", count],
];
const formatted = (value, format) => (value == null ? "–" : format(value));

function tiles(run) {
  return el("dl", { class: "tiles" }, FIGURES.map(([key, label, format]) => el("div", {}, el("dt", {}, label),
    el("dd", { class: key === "errors" && run.figures.errors > 0 && "error" }, formatted(run.figures[key], format)))));
}

function comparison(runs) {
  const rows = FIGURES.map(([key, label, format]) => {
    const [first, second] = runs.map((run) => run.figures[key]);
    const ratio = first > 0 && second != null && second >= 0 ? `${(second / first).toFixed(2)}×` : "";
    return el("tr", {}, [label, formatted(first, format), formatted(second, format), ratio].map((cell) => el("td", {}, cell)));
  });
  return el("table", { class: "comparison" }, el("tr", {}, ["", ...runs.map((run) => run.name), "Ratio"].map((name) => el("th", {}, name))), rows);
}

function dataCharts(run) {
  const errors = run.errors.map(([text, n]) => el("tr", {}, el("td", {}, `${count(n)} like`), el("td", { class: "error" }, text)));
  return [
    el("div", { class: "charts" }, histogram("Sampled tokens", run.lengths), histogram("Rewards", run.rewards),
      histogram("Groups, by their rewards", run.signal), histogram("Versions behind", run.staleness)),
    errors.length > 0 && el("table", { class: "errors" }, errors),
  ];
}

async function main() {
  const runs = await unpack("overviews"), paired = runs.length > 1;
  const maxSeconds = Math.max(...runs.map((run) => run.figures.seconds || 0)), peak = Math.max(...runs.map(peakOf));
  const each = (draw) => el("div", { class: paired ? "pair" : "" }, runs.map((run) => el("div", {}, paired && el("h3", {}, run.name), draw(run))));
  const section = (title, ...content) => el("section", {}, el("h2", {}, title), content);
  const samples = el("div"), viewers = [];
  const open = async (number) => samples.replaceChildren(...(viewers[number] ??= viewer(await unpack(`samples-${number}`))));
  const runMenu = el("select", { "aria-label": "Run", onchange: () => open(runMenu.selectedIndex) }, runs.map((run) => el("option", {}, run.name)));
  document.title = `${runs.map((run) => run.name).join(" and ")} – rollyard`;
  fill(document.querySelector("main"), {}, [
    el("h1", {}, runs.map((run) => run.name).join(" and "), el("small", {}, runs[0].model || "")),
    paired ? comparison(runs) : tiles(runs[0]),
    section("Where the time went", each((run) => [el("p", { class: "headline" }, run.headline), splitBar(run, maxSeconds)]),
      el("p", { class: "muted" }, "The mean of the replicas. Idle time and pauses are measured; busy time is divided by a model of their costs.")),
    section("Replicas", legend([["running", "Generating"], ["tools", "In tools"], ["queued", "Queued"], ["migration", "Migration"],
      ["update", "Weight update"], ["outage", "Out of service"], ["kv", "KV use"], ["hits", "Cache hits"]]),
      each((run) => timeline(run, maxSeconds, peak)),
      el("p", { class: "muted" }, `A row is ${count(peak)} samples high. The strip under it goes from 0 to 100%.`)),
    section("The data", each(dataCharts)),
    section("Samples", paired && runMenu, samples),
    el("div", { id: "tip", hidden: "" }),
  ]);
  await open(0);
  document.body.dataset.ready = "";
}

main();
