// What several views share.
import { query } from "./gate.js";
import { html, withCode } from "./html.js";
import { find, state } from "./state.js";

export const address = (route) => `#${query(route)}`;

// An unavailable button keeps the focus, which a disabled one would lose. A double click's second half does nothing.
export function Button({ onPress, off, danger, label, children }) {
  const press = (event) => off || event.detail > 1 || onPress();
  return html`<button type="button" class=${danger && "danger"} aria-disabled=${Boolean(off)} aria-label=${label} onClick=${press}>${children}</button>`;
}

export function Actions({ id, children }) {
  const outcome = state.outcomes.get(id);
  return html`<div class="actions" data-key=${id}>
    ${children}
    <p role="status" class="outcome ${outcome?.kind}">${outcome && withCode(outcome.text)}</p>
  </div>`;
}

export function Search() {
  const search = (event) => {
    event.preventDefault();
    const before = location.hash;
    location.hash = address({ bank: state.route.bank, q: state.typed.trim() });
    if (location.hash === before) find();
  };
  return html`<form role="search" class="actions" onSubmit=${search}>
    <input name="q" type="search" aria-label="Search by words or a name" placeholder="Words, or a name" value=${state.typed} onInput=${(event) => (state.typed = event.target.value)} />
    <button>Search</button>
  </form>`;
}

// `cursor` names the part of the address that says where this list's page begins.
export function Paged({ page, cursor, empty, children }) {
  if (!page) return html`<p class="muted">Loading…</p>`;
  const from = (after) => address({ ...state.route, [cursor]: after });
  // A link that leads nowhere stays, so that it keeps the focus.
  const toTheTop = (event) => event.target.closest("section").scrollIntoView();
  const link = (text, after, isOn) => html`<a href=${from(isOn ? after : state.route[cursor])} aria-disabled=${!isOn} onClick=${isOn && toTheTop}>${text}</a>`;
  return html`
    ${page.items.length ? html`<ul>${children}</ul>` : html`<p class="muted">${state.route[cursor] ? "Nothing is left on this page." : empty}</p>`}
    ${(state.route[cursor] || page.next) && html`<nav class="pages" aria-label="Pages">
      ${link("First page", null, Boolean(state.route[cursor]))} ${link("Next page", page.next, Boolean(page.next))}
    </nav>`}`;
}
