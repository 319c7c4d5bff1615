// The split, the timelines and the histograms.
const PARTS = [
  ["useful", "Useful work"],
  ["repeated", "Repeated prefill"],
  ["tail", "Waiting for the tail"],
  ["pauses", "Pauses"],
  ["waiting", "Waiting for tools or prompts"],
];
const WIDTH = 1000, BAND = 46, STRIP = 22, FIRST_LANES = 32;

function splitBar(run, longest) {
  const total = run.figures.seconds;
  if (!total) return null;
  const bar = PARTS.map(([part, label]) =>
    el("div", { class: part, title: label, style: `width:${(100 * run.split[part]) / longest}%` }));
  const rows = PARTS.map(([part, label]) =>
    el("tr", {}, el("td", {}, el("i", { class: part }), label), el("td", {}, seconds(Number(run.split[part].toFixed(2)))),
      el("td", {}, percent(run.split[part] / total))));
  return [el("div", { class: "split" }, bar), el("table", { class: "parts" }, rows)];
}

function laneChart(lane, span, longest, peak) {
  const bins = lane.running.length, x = (time) => (WIDTH * time) / longest, step = x(span) / bins;
  const area = (kind, values) => {
    const top = values.map((value, bin) => `V${(BAND * (1 - value / peak)).toFixed(1)}H${(step * (bin + 1)).toFixed(1)}`);
    return shape("path", { class: kind, d: `M0 ${BAND}${top.join("")}V${BAND}Z` });
  };
  const y = (share) => (BAND + 4 + (STRIP - 6) * (1 - share)).toFixed(1);
  const points = (values) => (values || []).flatMap((v, bin) => (v == null ? [] : [`${(step * (bin + 0.5)).toFixed(1)} ${y(v)}`]));
  const block = (kind) => ([start, end]) =>
    shape("rect", { class: kind, x: x(start), width: Math.max(x(end - start), 1.5), y: 0, height: BAND });
  const working = lane.running.map((value, bin) => value + lane.tools[bin]);
  const kv = points(lane.kv), hits = points(lane.hits);
  const chart = shape("svg", { viewBox: `0 0 ${WIDTH} ${BAND + STRIP}`, preserveAspectRatio: "none", role: "img" },
    shape("rect", { class: "strip", x: 0, y: BAND + 2, width: x(span), height: STRIP - 2 }),
    area("queued", working.map((value, bin) => value + lane.queued[bin])), area("tools", working), area("running", lane.running),
    lane.updates.map(block("update")), lane.outages.map(block("outage")),
    shape("path", { class: "move", d: lane.moves.map((n, bin) => (n ? `M${step * (bin + 0.5)} 0v8` : "")).join("") }),
    kv.length > 0 && shape("path", { class: "kv", d: `M${kv.join("L")}h0` }),
    shape("path", { class: "hits", d: hits.map((point) => `M${point}h0`).join("") }));
  chart.setAttribute("aria-label", `Timeline of ${lane.name}`);
  chart.addEventListener("pointermove", (event) => {
    const box = chart.getBoundingClientRect();
    showTip(event, describeMoment(lane, (longest * (event.clientX - box.left)) / box.width, span));
  });
  chart.addEventListener("pointerleave", () => showTip());
  return el("div", { class: "lane" }, el("span", { title: lane.name }, lane.name.replace(/^https?:\/\//, "")), chart);
}

function describeMoment(lane, time, span) {
  const bin = Math.floor((lane.running.length * time) / span), slack = span / 300;
  if (!(bin in lane.running)) return null;
  const within = ([start, end]) => start - slack <= time && time <= end + slack;
  const kv = (lane.kv || []).slice(0, bin + 1).findLast((value) => value != null);
  return [
    `${seconds(time)}: ${brief(lane.running[bin])} generating, ${brief(lane.tools[bin])} in tools, ${brief(lane.queued[bin])} queued`,
    kv != null && `KV cache ${percent(kv)} full${lane.kvEstimated ? ", estimated from the requests" : ""}`,
    lane.hits[bin] != null && `${percent(lane.hits[bin])} of new prompts cached`,
    lane.moves[bin] > 0 && `${lane.moves[bin]} moved away`,
    ...lane.updates.filter(within).map(([start, end, version]) => `Update to version ${version}, ${seconds(end - start)}`),
    ...lane.outages.filter(within).map(([, , state]) => `Replica is ${state}`),
  ].filter(Boolean).join("\n");
}

function showTip(event, text) {
  const tip = document.getElementById("tip");
  tip.hidden = !text;
  if (!text) return;
  tip.textContent = text;
  tip.style.left = `${Math.max(Math.min(event.clientX + 12, innerWidth - tip.offsetWidth - 8), 0)}px`;
  tip.style.top = `${event.clientY + 14}px`;
}

const peakOf = (run) => run.lanes.reduce(
  (most, lane) => lane.running.reduce((m, value, bin) => Math.max(m, value + lane.tools[bin] + lane.queued[bin]), most), 1);

function timeline(run, longest, peak) {
  if (!run.figures.seconds) return el("p", { class: "quiet" }, "No requests.");
  const draw = (lanes) => lanes.map((lane) => laneChart(lane, run.figures.seconds, longest, peak));
  const rest = run.lanes.slice(FIRST_LANES);
  const more = rest.length > 0 &&
    el("button", { onclick: () => more.replaceWith(...draw(rest)) }, `Show the other ${count(rest.length)} replicas`);
  const ticks = [0, 1, 2, 3, 4].map((tick) => el("span", {}, seconds((longest * tick) / 4)));
  return [draw(run.lanes.slice(0, FIRST_LANES)), more, el("div", { class: "lane" }, el("span"), el("div", { class: "ticks" }, ticks))];
}

function histogram(title, bars) {
  const most = Math.max(1, ...bars.map(([, n]) => n)), few = bars.length <= 8;
  if (!bars.some(([, n]) => n)) return el("figure", {}, el("figcaption", {}, title), el("p", { class: "quiet" }, "None."));
  const columns = bars.map(([label, n]) =>
    el("div", { title: `${label}: ${count(n)}` }, few && el("small", {}, count(n)),
      el("b", { style: `height:${n ? Math.max((70 * n) / most, 1) : 0}px` })));
  const labels = few ? bars.map(([label]) => label) : [bars[0][0].split(" to ")[0], bars.at(-1)[0].split(" to ").at(-1)];
  return el("figure", {}, el("figcaption", {}, title), el("div", { class: few ? "bars few" : "bars" }, columns),
    el("div", { class: few ? "ticks few" : "ticks" }, labels.map((label) => el("span", {}, label))));
}
