// The last 24 hours and seven days, drawn and then listed. Each mark has a lane and a pattern, so none needs its colour.
import { html } from "./html.js";

const DAY = 86_400, SHOWN = 5, THINNEST_PERCENT = 0.25;
const LANES = ["People", "Memory", "Held up", "Windows"];
const MARKS = {
  off: { label: "Gate off" },
  people: { label: "People used the model", lane: 0 },
  work: { label: "Memory work", lane: 1 },
  giving_way: { label: "Gave way", lane: 2 },
  failing: { label: "Failing", lane: 2 },
  window: { label: "Window", lane: 3 },
  lost: { label: "Lost window", lane: 3 },
};

function spansOf({ marks, periods }) {
  const windows = (failed) => periods.filter((each) => each.kind === "window" && each.failed === failed).map((each) => [each.started_at, each.until]);
  return { ...marks, window: windows(false), lost: windows(true) };
}

function Strip({ spans, start, end, now, label }) {
  const percent = (at) => Math.min(Math.max((at - start) / (end - start), 0), 1) * 100;
  const mark = (name, { lane }) => spans[name].filter(([from, to]) => to >= start && from < end).map(([from, to]) => {
    const across = { left: `${percent(from)}%`, width: `${Math.max(percent(to) - percent(from), THINNEST_PERCENT)}%` };
    return html`<i class="mark ${name}" style=${lane === undefined ? across : { ...across, top: `${lane * 25 + 2}%`, height: "21%" }} />`;
  });
  return html`<div class="strip" role="img" aria-label=${label}>
    ${Object.entries(MARKS).map(([name, how]) => mark(name, how))}
    ${now < end && html`<i class="mark future" style=${{ left: `${percent(now)}%`, right: 0 }} />`}
  </div>`;
}

export function Timeline({ history, gains }) {
  const { end, hours, days, text, periods } = history, spans = spansOf(history), start = end - DAY;
  const lost = (from, to) => periods.some((each) => each.kind === "window" && each.failed && each.until > from && each.until <= to);
  return html`<section id="timeline">
    <div>
      <h2>The last 24 hours</h2>
      <div class="track today">
        <div class="lanes" aria-hidden="true">${LANES.map((lane) => html`<span>${lane}</span>`)}</div>
        <${Strip} spans=${spans} start=${start} end=${end} now=${end} label=${text} />
        <div class="hours" aria-hidden="true">
          ${hours.map(({ at, label }) => html`<span style=${{ left: `${((at - start) / DAY) * 100}%` }}>${label}</span>`)}
        </div>
      </div>
      <p>${text}</p>
      <h2>Seven days, from midnight to midnight</h2>
      ${days.map(({ at, until, label, text }) => html`<div key=${at} class="track day">
        <span>${label}${lost(at, until) && html` <b class="error" title="A window was lost">✕</b>`}</span>
        <${Strip} spans=${spans} start=${at} end=${until} now=${end} label="On ${label}, ${text}${lost(at, until) ? " A window was lost." : ""}" />
      </div>`)}
      <p class="legend muted">${Object.entries(MARKS).map(([name, { label }]) => html`<span><i class="mark ${name}" />${label}</span>`)}</p>
    </div>
    <aside id="gains">
      <h2>What the gate has done</h2>
      ${gains.length ? html`<ul>${gains.map((gain) => html`<li>${gain}</li>`)}</ul>` : html`<p class="muted">Nothing has been measured yet.</p>`}
    </aside>
  </section>`;
}

export function History({ history }) {
  const rows = history.periods.map((period) => html`<li key=${period.id}>
    <b>${period.failed && "✕ "}${period.title}</b> <span class=${period.failed && "error"}>${period.text}</span>
  </li>`);
  return html`<section id="history">
    <h2>Windows and flushes</h2>
    ${rows.length ? html`<ul>${rows.slice(0, SHOWN)}</ul>` : html`<p class="muted">Nothing has been delivered yet.</p>`}
    ${rows.length > SHOWN && html`<details><summary>${rows.length - SHOWN} earlier</summary><ul>${rows.slice(SHOWN)}</ul></details>`}
  </section>`;
}
