// A filter applies as soon as a name is picked or its box is left, so that the boxes always agree with the figures.
import { parse, update } from "./update.js";

let latest;

async function apply(form) {
  const address = new URL(form.action);
  address.search = new URLSearchParams([...new FormData(form)].filter(([, value]) => value));
  latest = address;
  const response = await fetch(address).catch(() => null);
  if (!response?.headers.get("Content-Type")?.startsWith("text/html")) return form.submit();
  const page = await parse(response);
  if (latest !== address) return;
  history.pushState(null, "", address);
  shown = location.search;
  document.title = page.title;
  for (const part of [".top nav", "main"]) update(document.querySelector(part), page.querySelector(part));
}

document.addEventListener("focusout", ({ target }) => {
  if (target.matches("input[list]") && target.value !== target.defaultValue) apply(target.form);
});

document.addEventListener("input", ({ target, inputType }) => {
  const wasPicked = !inputType || inputType === "insertReplacementText";
  if (target.matches("input[list]") && wasPicked) apply(target.form);
});

let shown = location.search;
addEventListener("popstate", () => location.search !== shown && location.reload());
addEventListener("pageshow", ({ persisted }) => persisted && document.querySelector(".filters")?.reset());
