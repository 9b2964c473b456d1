// The operator's page. The gate works out every sentence and verdict; this only shows them.
import { Dialog } from "./dialog.js";
import { Chart, History } from "./history.js";
import { html, render, withCode } from "./html.js";
import { Backlog, Hits, Newest, Place, SetAside, Writes } from "./lists.js";
import { Actions, Button, Search } from "./parts.js";
import { isSignedIn, isStale, send, signIn, start, state, update } from "./state.js";

const FIRST_LINES = ["Queue", "Next"];
const PAUSES = [["1800", "30 min"], ["3600", "1 h"], ["7200", "2 h"], ["28800", "8 h"], ["86400", "1 day"], ["", "until resumed"]];

function Header({ status }) {
  const shown = isStale() ? "stale" : !status ? "…" : status.flushing ? "flushing" : status.state;
  return html`<header>
    <h1><a href="#">hsgate</a></h1>
    <span id="state" class="badge ${shown}">${shown.replace("_", " ")}</span>
    ${shown === "flushing" && status.paused && html`<span class="badge paused">paused</span>`}
    <${Actions} id="drain">
      <${Button} onPress=${() => send("drain", "flush")}>Flush now<//>
      <span class="joined">
        <${Button} onPress=${() => send("drain", "pause", { seconds: Number(state.pauseFor) || null })}>Pause<//>
        <select aria-label="How long to pause" value=${state.pauseFor} onChange=${(event) => update({ pauseFor: event.target.value })}>
          ${PAUSES.map(([seconds, label]) => html`<option value=${seconds}>${label}</option>`)}
        </select>
      </span>
      <${Button} off=${!status?.paused} onPress=${() => send("drain", "resume")}>Resume<//>
    <//>
  </header>`;
}

function Stale() {
  const since = state.status && ` What is shown is from ${state.status.now_text}.`;
  return html`<p id="stale" role="alert">${isStale() && `${state.problem || "The gate does not answer."}${since || ""}`}</p>`;
}

function SignIn() {
  const submit = (event) => {
    event.preventDefault();
    signIn(event.target.token.value);
  };
  return html`<form id="sign-in" onSubmit=${submit}>
    <label for="token">Banks and writes need the token. Run <code>hsgate page</code>, or paste <code>admin.token</code> from the data folder.</label>
    <div class="actions">
      <input id="token" type="password" autocomplete="off" required /><button>Show them</button>
      <p role="status" class="outcome refused">${state.tokenProblem}</p>
    </div>
  </form>`;
}

function Verdict({ status: { verdict, problems, stuck } }) {
  return html`<section id="verdict" class=${problems.length ? "attention" : "healthy"}>
    <p class="lead" role="status">${verdict.text}</p>
    ${verdict.page_advice && html`<p>${withCode(verdict.page_advice)}</p>`}
    ${problems.slice(1).map(({ text, page_advice }) => html`<p key=${text} class="also">Also: ${text} ${withCode(page_advice)}</p>`)}
    ${(stuck?.length > 0 || state.outcomes.has("stuck")) && html`<${Actions} id="stuck">
      <${Button} off=${!stuck?.length} onPress=${() => update({ dialog: { kind: "release", work: stuck } })}>Release stuck work<//>
    <//>`}
    ${stuck?.length > 1 && html`<ul id="stuck-work">${stuck.map((work) => html`<li key=${work.id} class="row">
      <div>The ${work.text}.</div>
      <${Button} label="Release the ${work.text}" onPress=${() => update({ dialog: { kind: "release", work: [work] } })}>Release only this<//>
    </li>`)}</ul>`}
  </section>`;
}

function Summary({ status: { explanation, lines } }) {
  const texts = (label) => lines.filter((line) => line.label === label).map(({ text }) => html`<p>${text}</p>`);
  return html`<section id="summary">
    ${texts("Queue")}<p id="reason" class="lead">${explanation}</p>${texts("Next")}
    ${isSignedIn() && html`<${Search} />`}
  </section>`;
}

function Details({ status: { lines, gains, no_facts } }) {
  const rest = [...lines.filter(({ label }) => !FIRST_LINES.includes(label)), ...gains.map((text) => ({ label: "Saved", text }))];
  return html`<section id="details">
    <dl>${rest.map(({ label, text }, n) => html`<div key=${label === rest[n - 1]?.label ? n : label}><dt>${label}</dt><dd>${withCode(text)}</dd></div>`)}</dl>
    ${no_facts?.latest.length > 3 && html`<details>
      <summary>The last ${no_facts.latest.length} that gave no facts; the log names all</summary>
      <ul>${no_facts.latest.map(({ bank, document }) => html`<li>${bank} / ${document}</li>`)}</ul>
    </details>`}
  </section>`;
}

function View({ status }) {
  const { bank, document } = isSignedIn() ? state.route : {}, { history } = state;
  if (bank && document) return html`<${Place} /><${Writes} />`;
  if (bank) return html`<${Place} /><${Hits} /><${SetAside} /><${Backlog} /><${Newest} />`;
  return html`
    <${Summary} status=${status} />
    ${isSignedIn() && html`<${Hits} /><${SetAside} /><${Newest} /><${Backlog} />`}
    ${history?.chart && html`<${Chart} chart=${history.chart} />`}
    <${Details} status=${status} />
    ${history && html`<${History} periods=${history.periods} />`}`;
}

function Page() {
  const { status } = state;
  return html`
    <${Header} status=${status} />
    <${Stale} />
    ${(status || state.locked) && !isSignedIn() && html`<${SignIn} />`}
    ${status && html`<main class=${isStale() && "stale"}><${Verdict} status=${status} /><${View} status=${status} /></main>`}
    <${Dialog} />`;
}

start(() => render(html`<${Page} />`, document.getElementById("page")));
