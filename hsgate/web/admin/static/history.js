// The last seven days.
import { html } from "./html.js";

const WIDTH = 1000, HEIGHT = 100, SHOWN = 5;

// Each stretch in which the gate was running is an area of its own, so that a gap shows as one.
function areas(samples, x, y, longestGap) {
  const stretches = [];
  samples.forEach(([at, writes], n) => {
    if (!n || at - samples[n - 1][0] > longestGap) stretches.push([]);
    stretches.at(-1).push([x(at), y(writes)]);
  });
  return stretches.map((points) => `M${points[0][0]},${HEIGHT} L${points.join(" ")} V${HEIGHT}`).join(" ");
}

function Chart({ start, end, days, samples, sample_seconds, periods }) {
  const most = Math.max(...samples.map(([, writes]) => writes));
  const x = (at) => +(Math.max((at - start) / (end - start), 0) * WIDTH).toFixed(1);
  const y = (writes) => +(HEIGHT - (writes / (most || 1)) * (HEIGHT - 4)).toFixed(1);
  const peak = most.toLocaleString("en");
  return html`<figure>
    <figcaption class="muted">
      <span class="key backlog">Writes waiting, at most ${peak}</span> <span class="key window">Window</span> <span class="key flush">Flush</span> <span class="key other">Lulls and others</span>
    </figcaption>
    <svg class="chart" viewBox="0 0 ${WIDTH} ${HEIGHT}" preserveAspectRatio="none" role="img" aria-label="Writes waiting over seven days: at most ${peak}, and ${samples.at(-1)[1]} now.">
      ${periods.map((period) => html`<rect key=${period.id} class=${["window", "flush"].includes(period.kind) ? period.kind : "other"} x=${Math.min(x(period.started_at), WIDTH - 3)} width=${Math.max(x(period.until) - x(period.started_at), 3)} height=${HEIGHT}>
        <title>${period.title}: ${period.text}</title>
      </rect>`)}
      ${days.map(({ at }) => html`<line x1=${x(at)} x2=${x(at)} y2=${HEIGHT} />`)}
      <path d=${areas(samples, x, y, 3 * sample_seconds)} />
    </svg>
    <svg class="days" aria-hidden="true">
      ${days.map(({ at, label }) => html`<text x="${x(at) / 10}%" y="14" text-anchor=${x(at) > 0.92 * WIDTH ? "end" : "start"}>${label}</text>`)}
    </svg>
  </figure>`;
}

export function History({ history }) {
  const rows = history.periods.map((period) => html`<li key=${period.id}>
    <b>${period.title}</b> <span class=${period.failed && "error"}>${period.text}</span>
  </li>`);
  return html`<section id="history">
    <h2>The last seven days</h2>
    <${Chart} ...${history} />
    ${rows.length ? html`<ul>${rows.slice(0, SHOWN)}</ul>` : html`<p class="muted">Nothing has been delivered yet.</p>`}
    ${rows.length > SHOWN && html`<details><summary>${rows.length - SHOWN} earlier</summary><ul>${rows.slice(SHOWN)}</ul></details>`}
  </section>`;
}
