// The record: one chart of the backlog and the model's time, and a row for each run of the drain.
import { html } from "./html.js";
import { Button } from "./parts.js";
import { state, showSpan, update } from "./state.js";

const SHOWN = 5, HEIGHT = 100;
const KEYS = { ArrowLeft: -1, ArrowRight: 1, Home: -Infinity, End: Infinity };

// One bar for each point. `top` and `bottom` give its ends, from 0 to 1.
function bars({ points, start, step }, top, bottom = () => 0) {
  const drawn = points.filter((point) => top(point) > bottom(point));
  const y = (share) => HEIGHT * (1 - Math.min(share, 1));
  return drawn.map((point) => `M${(point.at - start) / step} ${y(bottom(point))}V${y(Math.max(top(point), bottom(point) + 0.02))}h1V${y(bottom(point))}z`).join("");
}

function Panel({ chart, title, children }) {
  return html`<p class="muted">${title}</p>
    <svg viewBox="0 0 ${(chart.end - chart.start) / chart.step} ${HEIGHT}" preserveAspectRatio="none" aria-hidden="true">
      ${children}
      ${state.pointAt && html`<rect class="cursor" x=${(state.pointAt - chart.start) / chart.step} width="1" height=${HEIGHT} />`}
    </svg>`;
}

export function Chart({ chart }) {
  const { points, start, end, step, ticks, zone } = chart;
  const most = Math.max(1, ...points.map((point) => point.backlog));
  const memory = (point) => point.memory_seconds / step, both = (point) => memory(point) + point.people_seconds / step;
  const number = points.findIndex((point) => point.at === state.pointAt);
  const hover = ({ clientX, currentTarget }) => {
    const { left, width } = currentTarget.getBoundingClientRect();
    update({ pointAt: start + Math.floor((((clientX - left) / width) * (end - start)) / step) * step });
  };
  const move = (event) => {
    if (!(event.key in KEYS)) return;
    event.preventDefault();
    update({ pointAt: points[Math.min(Math.max(number + KEYS[event.key], 0), points.length - 1)]?.at });
  };
  const hint = state.pointAt ? "Nothing was recorded at that time." : "For the values, point at the chart, or focus it and use the arrow keys.";
  return html`<section id="chart">
    <div class="row">
      <h2>The last ${state.span}</h2>
      <${Button} onPress=${() => showSpan(state.span === "day" ? "week" : "day")}>Show ${state.span === "day" ? "a week" : "a day"}<//>
    </div>
    <figure tabindex="0" aria-label="The chart" aria-describedby="values" onPointerMove=${hover} onKeyDown=${move}
      onFocus=${() => number < 0 && update({ pointAt: points.at(-1)?.at })}>
      <${Panel} chart=${chart} title="Writes waiting, up to ${most.toLocaleString("en")}">
        <path class="backlog" d=${bars(chart, (point) => point.backlog / most)} />
      <//>
      ${chart.has_model && html`<${Panel} chart=${chart} title=${html`The model's time, for <b class="memory">memory</b> below and <b class="people">people</b> above`}>
        <path class="memory" d=${bars(chart, memory)} /><path class="people" d=${bars(chart, both, memory)} />
      <//>`}
      <div class="ticks muted">${ticks.map(({ at, label }) => html`<span style=${{ left: `${((at - start) / (end - start)) * 100}%` }}>${label}</span>`)}</div>
      <figcaption class="muted">Times are in ${zone}.</figcaption>
    </figure>
    <p id="values" role="status">${points[number]?.text ?? hint}</p>
  </section>`;
}

export function History({ periods }) {
  const rows = periods.map((period) => html`<li key=${period.id}>
    <b>${period.failed && "✕ "}${period.title}</b> <span class=${period.failed && "error"}>${period.text}</span>
  </li>`);
  return rows.length > 0 && html`<section id="history">
    <h2>Runs of the drain</h2>
    <ul>${rows.slice(0, SHOWN)}</ul>
    ${rows.length > SHOWN && html`<details><summary>${rows.length - SHOWN} earlier</summary><ul>${rows.slice(SHOWN)}</ul></details>`}
  </section>`;
}
