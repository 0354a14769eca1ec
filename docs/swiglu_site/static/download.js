// On a page that was opened as a file, a browser ignores a link's `download` and refuses `fetch`, but still runs
// scripts. So each notebook has a script beside it, which calls this function.
function saveNotebook(name, text) {
  const link = document.createElement("a");
  link.href = URL.createObjectURL(new Blob([text], { type: "application/x-ipynb+json" }));
  link.download = name;
  link.click();
}

document.addEventListener("click", (event) => {
  const link = event.target.closest('a.download[href$=".ipynb"]');
  if (!link || location.protocol !== "file:") return;
  event.preventDefault();
  const script = document.createElement("script");
  script.src = `${link.href}.js`;
  document.head.append(script);
});
