// Banks, documents and writes, with what can be done to each.
import { html } from "./html.js";
import { Actions, Button, Paged, Search, address } from "./parts.js";
import { askToDrop, find, keyOf, send, state, toggleText, update } from "./state.js";

function Write({ row, named }) {
  const { write, bank, document, earlier_set_aside: earlier } = row, gone = row.gone || !row.is_queued;
  const key = keyOf(row), text = state.texts.get(write);
  const inOrder = earlier ? { bank, document, up_to: write } : { write };
  return html`<li class=${row.gone && "gone"}>
    <b>Write ${write}</b>${named && html` to <a href=${address({ bank, document })}>${bank} / ${document}</a>`}
    <p class="muted">${row.text}</p>
    ${row.preview && html`<p class="quote">${row.preview}</p>`}
    ${!row.gone && html`<p>${row.fate}</p>`}
    ${row.error && html`<p class="error">${row.error}</p>`}
    ${(row.is_queued || state.outcomes.has(key)) && html`<${Actions} id=${key}>
      ${row.state === "set_aside" && html`<${Button} off=${gone} onPress=${() => send(key, "retry", inOrder)}>${earlier ? `Retry, after ${earlier} earlier` : "Retry"}<//>`}
      ${row.key_refused && html`<${Button} off=${gone} onPress=${() => update({ dialog: { kind: "key", key, row, inOrder } })}>Retry with a new key…<//>`}
      ${row.weaker_protections && html`<${Button} off=${gone} danger onPress=${() => update({ dialog: { kind: "unprotected", key, row } })}>Retry unprotected…<//>`}
      <${Button} off=${gone && text === undefined} onPress=${() => toggleText(row)}>${text === undefined ? "Show text" : "Hide text"}<//>
      <${Button} off=${gone} danger onPress=${() => askToDrop(key, { write, waiting: true })}>Drop…<//>
    <//>`}
    ${text !== undefined && html`<pre tabindex="0">${text}</pre>`}
  </li>`;
}

const linkTo = ({ bank, document }) => html`<a href=${address({ bank, document })}>${document ? `${bank} / ${document}` : bank}</a>`;

export function Hits() {
  const { found } = state;
  if (!state.route.q) return null;
  const withKey = (event) => {
    event.preventDefault();
    find(event.target.elements.key.value.trim());
  };
  return html`<section id="hits">
    <h2>Text with all of those words</h2>
    ${!found ? html`<p class="muted">Searching…</p>` : html`
      <ul>${found.items.map((hit) => html`<li><p class="quote">${hit.line}</p><p>${hit.fate}</p><p class="muted">${linkTo(hit)}, ${hit.when}</p></li>`)}</ul>
      ${found.error ? html`<p class="error">${found.error}</p>` : !found.items.length && html`<p class="muted">Nothing was found.</p>`}
      ${found.notes.map((note) => html`<p class="muted">${note}</p>`)}
      ${found.needs_key && html`<form class="actions" onSubmit=${withKey}>
        <input name="key" type="password" autocomplete="off" required aria-label="Hindsight's key" placeholder="Hindsight's key" />
        <button>Search Hindsight</button>
      </form>`}`}
  </section>`;
}

export function Newest() {
  const page = state.lists.newest;
  if (!(page?.items.length || (page && state.route.newest_after))) return null;
  return html`<section id="newest">
    <h2>The newest writes</h2>
    <${Paged} page=${page} cursor="newest_after">
      ${page.items.map((row) => html`<li key=${row.write}>
        ${row.preview && html`<p class="quote">${row.preview}</p>`}
        <p>${row.fate}</p>
        <p class="muted">${linkTo(row)}. ${row.text}</p>
      </li>`)}
    <//>
  </section>`;
}

export function SetAside() {
  const { bank, q, aside_after } = state.route, page = state.lists.aside;
  if (!(page?.items.length || aside_after || state.outcomes.has("aside"))) return null;
  const where = (bank ? " in this bank" : "") + (q ? ", matching or not" : "");
  return html`<section id="aside">
    <h2>Set aside${q ? ", of those that match" : !bank && `: ${state.status.counts.set_aside}`}</h2>
    <${Actions} id="aside">
      <${Button} onPress=${() => send("aside", "retry", { bank })}>Retry all${where}<//>
      <${Button} danger onPress=${() => askToDrop("aside", { bank, all: true })}>Drop all${where}…<//>
    <//>
    <${Paged} page=${page} cursor="aside_after" empty="Nothing is set aside.">
      ${page?.items.map((row) => html`<${Write} key=${row.write} row=${row} named />`)}
    <//>
  </section>`;
}

function Queued({ row, withBank }) {
  const { bank, document, gone } = row, key = keyOf(row);
  return html`<li class="row ${gone && "gone"}">
    <div>
      <a href=${address({ bank, document })}>${withBank && document ? `${bank} / ${document}` : document ?? bank}</a>
      <p class="muted">${gone ? "No longer waiting." : row.text}</p>
      ${!gone && row.why && html`<p>${row.why}</p>`}
      ${!gone && row.error && html`<p class="error">${row.error}</p>`}
    </div>
    <${Actions} id=${key}>
      <${Button} off=${gone || !row.writes} label="Send now: ${document ?? bank}" onPress=${() => send(key, "flush", { bank, document })}>Send now<//>
    <//>
  </li>`;
}

// In a bank it lists documents. On the overview it lists banks, and a search finds documents too.
export function Backlog() {
  const { bank, q } = state.route, { banks, documents } = state.lists;
  const rows = (page) => page?.items.map((row) => html`<${Queued} key=${keyOf(row)} row=${row} withBank=${!bank} />`);
  const empty = (what) => (q ? `No ${what}'s name matches.` : "Nothing is waiting.");
  return html`<section id=${bank ? "documents" : "banks"}>
    <h2>Waiting, by ${bank ? "document" : "bank"}</h2>
    ${!bank && html`<${Paged} page=${banks} cursor="after" empty=${empty("bank")}>${rows(banks)}<//>`}
    ${(bank || q) && html`<${Paged} page=${documents} cursor=${bank ? "after" : "documents_after"} empty=${empty("document")}>${rows(documents)}<//>`}
  </section>`;
}

export function Place() {
  const { bank, document } = state.route, scope = { bank, document };
  const queued = document && state.lists.documents?.items[0];
  const setAside = state.lists.writes?.items.some((row) => row.state === "set_aside" && !row.gone);
  return html`<section>
    <nav aria-label="Place"><a href="#">Overview</a> / ${document ? html`<a href=${address({ bank })}>${bank}</a> / document` : "bank"}</nav>
    <h2 class="name" tabindex="-1" key=${address(scope)} ref=${takeFocus}>${document ?? bank}</h2>
    ${queued && html`<p>${queued.why}</p>`}
    <${Actions} id="place">
      <${Button} onPress=${() => send("place", "flush", scope)}>Send this ${document ? "document" : "bank"} now<//>
      ${document && html`<${Button} off=${!setAside} onPress=${() => send("place", "retry", scope)}>Retry what is set aside<//>`}
      <${Button} danger onPress=${() => askToDrop("place", { ...scope, waiting: true })}>Drop all its writes…<//>
    <//>
    ${!document && html`<${Search} />`}
  </section>`;
}

const takeFocus = (heading) => heading?.focus();

export function Writes() {
  const page = state.lists.writes;
  return html`<section id="writes">
    <h2>Its writes, newest first</h2>
    <${Paged} page=${page} cursor="after" empty="The gate has seen no write to this document in the last eight days.">
      ${page?.items.map((row) => html`<${Write} key=${row.write} row=${row} />`)}
    <//>
  </section>`;
}
