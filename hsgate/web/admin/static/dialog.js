// The questions that come before an action.
import { html } from "./html.js";
import { Button } from "./parts.js";
import { send, state, update } from "./state.js";

// It is closed before it is removed, so that the browser gives the focus back.
const close = () => document.querySelector("dialog").close();
const open = (dialog) => dialog && !dialog.open && dialog.showModal();

function Drop({ dialog: { key, text, chosen } }) {
  const drop = () => {
    close();
    send(key, "drop", chosen);
  };
  return html`<p id="question">${text}</p>
    <div class="actions"><${Button} onPress=${close}>Keep<//><${Button} danger onPress=${drop}>Drop for good<//></div>`;
}

function NewKey({ dialog: { key, row, inOrder } }) {
  const scopes = { write: inOrder, document: { bank: row.bank, document: row.document }, all: {} };
  const retry = (event) => {
    event.preventDefault();
    const { scope, secret } = event.target.elements;
    close();
    send(key, "retry", { ...scopes[scope.value], caller: row.caller, key: secret.value.trim() });
  };
  return html`<form onSubmit=${retry}>
    <label id="question">The new key <input name="secret" type="password" autocomplete="off" required /></label>
    <label>Use it for
      <select name="scope">
        <option value="all">all writes made with the old key</option>
        <option value="document">this document's</option>
        <option value="write">this write</option>
      </select>
    </label>
    <div class="actions"><${Button} onPress=${close}>Cancel<//><button>Retry with it</button></div>
  </form>`;
}

function Release({ dialog: { work } }) {
  const release = (workers_restarted) => () => {
    close();
    send("stuck", "release", { ids: work.map(({ id }) => id), workers_restarted });
  };
  return html`<div id="question">
      <ul>${work.map(({ text }) => html`<li>The ${text}.</li>`)}</ul>
      <p>Has every worker of Hindsight's been restarted since this work began?
        One that still has a write would store it a second time, or over a newer one.</p>
    </div>
    <div class="actions"><${Button} onPress=${close}>Cancel<//>
      <${Button} onPress=${release(false)}>No, release only what is safe<//>
      <${Button} danger onPress=${release(true)}>Yes, release it<//></div>`;
}

function Unprotected({ dialog: { key, row } }) {
  const retry = () => {
    close();
    send(key, "retry", { write: row.write, unprotected: true });
  };
  return html`<p id="question">Write ${row.write} to ${row.bank} / ${row.document} was accepted under protections that its bank no longer has.
      Store it under the present ones, with any secret that it holds?</p>
    <div class="actions"><${Button} onPress=${close}>Cancel<//><${Button} danger onPress=${retry}>Store it unprotected<//></div>`;
}

const QUESTIONS = { drop: Drop, key: NewKey, release: Release, unprotected: Unprotected };

export function Dialog() {
  const { dialog } = state;
  return dialog && html`<dialog ref=${open} aria-labelledby="question" onClose=${() => state.dialog === dialog && update({ dialog: null })}>
    <${QUESTIONS[dialog.kind]} dialog=${dialog} />
  </dialog>`;
}
