// Preact 11.3.0 and htm 3.1.1, each beside its licence. They set every value as text, never as markup.
import htm from "./htm.js";
import { h } from "./preact.js";

export { render } from "./preact.js";
export const html = htm.bind(h);

// The gate's sentences mark commands and settings with backticks.
export const withCode = (text) => text.split("`").map((part, n) => (n % 2 ? html`<code>${part}</code>` : part));
