// Every page works without this. It keeps a live page fresh, in place, so that focus, scroll and selection stay put.
const main = document.querySelector("main");
const toggle = document.querySelector("#live");

// The cookie has taken over, so the token need not stay where it could be seen or copied with a link.
const address = new URL(location.href);
if (address.searchParams.has("token")) {
  address.searchParams.delete("token");
  history.replaceState(null, "", address);
}

function morph(old, fresh) {
  if (old.nodeName !== fresh.nodeName || old.id !== fresh.id) return old.replaceWith(fresh);
  if (old.nodeType !== Node.ELEMENT_NODE) {
    if (old.data !== fresh.data) old.data = fresh.data;
    return;
  }
  if (old.hasAttribute("data-keep") || old.isEqualNode(fresh)) return;
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    if (name === "open") continue;
    if (fresh.hasAttribute(name)) old.setAttribute(name, fresh.getAttribute(name));
    else old.removeAttribute(name);
  }
  const [had, has] = [[...old.childNodes], [...fresh.childNodes]];
  has.forEach((child, index) => (had[index] ? morph(had[index], child) : old.append(child)));
  had.slice(has.length).forEach((child) => child.remove());
}

const isPaused = () => toggle.dataset.state === "Paused";

function show(state) {
  toggle.dataset.state = toggle.textContent = state;
  toggle.title = state === "Paused" ? "Resume updates" : "Pause updates";
}

function askForNewAddress() {
  show("Reconnecting");
  toggle.textContent = "Open the new address";
  toggle.title = "The dashboard was restarted, and has printed an address with a new token.";
  toggle.disabled = true;
}

async function refresh() {
  const response = await fetch(location.href, { signal: AbortSignal.timeout(10_000) });
  if (response.status === 403) return "Restarted";
  if (!response.ok) throw new Error(response.statusText);
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  if (!isPaused()) morph(main, page.querySelector("main"));
  return "Live";
}

async function follow() {
  toggle.hidden = false;
  toggle.addEventListener("click", () => show(isPaused() ? "Live" : "Paused"));
  show("Live");
  while (main.dataset.live) {
    await new Promise((resolve) => setTimeout(resolve, Number(main.dataset.live)));
    if (isPaused() || document.hidden) continue;
    const state = await refresh().catch(() => "Reconnecting");
    if (state === "Restarted") return askForNewAddress();
    if (!isPaused()) show(state);
  }
  toggle.hidden = true;
}

if (main.dataset.live) follow();

for (const input of document.querySelectorAll("input[list]")) {
  input.addEventListener("input", (event) => {
    const wasPicked = !event.inputType || event.inputType === "insertReplacementText";
    if (wasPicked) input.form.requestSubmit();
  });
}
