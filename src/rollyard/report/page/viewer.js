// The sample viewer: a searchable list of samples, and the tokens of the selected one.
const PAGE = 50;
const SORTS = {
  "By row": null,
  "Longest first": (table) => (a, b) => table.length[b] - table.length[a],
  "Best first": (table) => (a, b) => (table.reward[b] ?? -1e300) - (table.reward[a] ?? -1e300),
  "Worst first": (table) => (a, b) => (table.reward[a] ?? 1e300) - (table.reward[b] ?? 1e300),
};
const COLOURS = {
  mask: { of: () => "sampled", key: () => [["prompt", "Prompt"], ["sampled", "Sampled"], ["given", "Given, not trained on"]] },
  logprob: { // nll is the negative logprob, in hundredths
    of: (version, nll) => `p${[10, 70, 230, 460].filter((bound) => nll > bound).length}`,
    key: () => ["over 90%", "50%", "10%", "1%", "less likely"].map((label, step) => [`p${step}`, label]),
  },
  version: { of: (version) => `v${version % 6}`, key: (versions) => versions.map((v) => [`v${v % 6}`, `Version ${v}`]) },
};

function viewer({ table, strings, kept, prompts, pieces }) {
  const all = table.row.map((_, at) => at);
  const decode = (tokens) => tokens.map((token) => pieces[token]).join("");
  const promptTexts = [], texts = new Map(), shown = Object.keys(kept).length;
  let found = all, limit = PAGE, chosen = null, timer;

  function textOf(at) {
    if (!texts.has(at)) {
      const parts = kept[at].segments.map((s) => (promptTexts[s.prompt] ??= decode(prompts[s.prompt])) + decode(s.tokens) + (s.text || ""));
      texts.set(at, [...parts, kept[at].metadata].join("\n").toLowerCase());
    }
    return texts.get(at);
  }

  function search() {
    const query = box.value.trim().toLowerCase(), row = /^row[ :]*(\d+)$/.exec(query);
    const hits = strings.map((string) => string.toLowerCase().includes(query));
    found = all.filter((at) => (!only.checked || at in kept) && (row ? table.row[at] === Number(row[1])
      : !query || hits[table.finish[at]] || hits[table.error[at]] || (at in kept && textOf(at).includes(query))));
    if (SORTS[order.value]) found.sort(SORTS[order.value](table));
    limit = PAGE;
    choose(found[0] ?? null);
  }

  function choose(at) {
    chosen = at;
    drawList();
    detail.replaceChildren(...(at == null ? [] : sample(at).flat().filter(Boolean)));
  }

  function drawList() {
    const line = (at) => el("tr", {
      class: [at === chosen && "chosen", !(at in kept) && "muted"].filter(Boolean).join(" "), tabindex: 0,
      onclick: () => choose(at), onkeydown: (event) => event.key === "Enter" && choose(at),
    }, [table.row[at], table.sample[at], count(table.length[at]), table.reward[at] == null ? "" : rounded(table.reward[at]),
      table.error[at] == null ? strings[table.finish[at]] : "error"].map((cell) => el("td", {}, String(cell))));
    const head = el("tr", {}, ["Row", "Sample", "Tokens", "Reward", "End"].map((name) => el("th", {}, name)));
    const more = el("button", { onclick: () => ((limit += 4 * PAGE), drawList()) }, "Show more");
    list.replaceChildren(el("table", {}, head, found.slice(0, limit).map(line)), found.length > limit ? more : "");
    total.textContent = `${count(found.length)} of ${count(all.length)} samples`;
  }

  function sample(at) {
    const reward = table.reward[at] == null ? "no reward" : `reward ${rounded(table.reward[at])}`, data = kept[at];
    const head = [
      el("h3", {}, `Row ${table.row[at]}, sample ${table.sample[at]}: ${reward}, ${table.turns[at]} turn${table.turns[at] === 1 ? "" : "s"}`),
      table.error[at] != null && el("p", { class: "error" }, strings[table.error[at]]),
    ];
    if (!data) return [head, el("p", {}, `Its tokens are not in this page. Make the report again with --row ${table.row[at]}.`)];
    const versions = [...new Set(data.segments.flatMap((s) => s.versions.map(([version]) => version)))].filter((v) => v >= 0);
    const notes = [data.metadata, data.info].filter((text) => text && text !== "{}").map((text) => el("pre", { class: "muted" }, text));
    return [head, legend(COLOURS[colour.value].key(versions)), data.segments.flatMap(segment), notes];
  }

  function segment(part, number, parts) {
    const text = el("pre", { class: "tokens" }, el("span", { class: "prompt" }, decode(prompts[part.prompt])));
    let at = 0;
    for (const [version, size] of part.versions) {
      if (version < 0) text.append(el("span", { class: "given" }, decode(part.tokens.slice(at, at + size))));
      for (let token = at; version >= 0 && token < at + size; token++) {
        const nll = part.logprobs[token], title = `logprob ${(-nll / 100).toFixed(2)}, version ${version}`;
        text.append(el("span", { class: COLOURS[colour.value].of(version, nll), title }, pieces[part.tokens[token]]));
      }
      at += size;
    }
    return [parts.length > 1 && el("h4", {}, `Segment ${number}`), text, part.text && el("pre", {}, part.text)];
  }

  const menu = (label, names, onchange) => el("select", { "aria-label": label, onchange }, names.map((name) => el("option", {}, name)));
  const box = el("input", {
    type: "search", "aria-label": "Search", placeholder: "Search text and errors, or: row 12",
    oninput: () => (clearTimeout(timer), (timer = setTimeout(search, 150))),
  });
  const order = menu("Order", Object.keys(SORTS), search), colour = menu("Colour", Object.keys(COLOURS), () => choose(chosen));
  const only = el("input", { type: "checkbox", checked: shown < all.length && shown > 0 && "", onchange: search });
  const list = el("div", { class: "list" }), detail = el("div", { class: "detail" }), total = el("span", { class: "muted total" });
  const limited = shown < all.length && el("label", {}, only, ` Only the ${count(shown)} whose tokens are in this page`);
  search();
  return [el("div", { class: "controls" }, box, order, el("label", {}, "Colour by ", colour), limited, total),
    el("div", { class: "viewer" }, list, detail)];
}
