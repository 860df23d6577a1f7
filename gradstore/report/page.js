// Draws each chart from the JSON element after it. Zooming one chart over steps zooms the others too.
const options = {
  responsive: true,
  displaylogo: false,
  modeBarButtons: [["toImage", "zoom2d", "pan2d", "resetScale2d"]],
};
const charts = [...document.querySelectorAll(".chart")];
const overSteps = charts.filter((chart) => !["dag", "differences"].includes(chart.id));
let following = false;

async function follow(leader, change) {
  if (following || !Object.keys(change).some((key) => key.startsWith("xaxis."))) return;
  following = true;
  const axis = leader.layout.xaxis;
  const update = axis.autorange ? { "xaxis.autorange": true } : { "xaxis.range": [...axis.range] };
  await Promise.all(overSteps.filter((chart) => chart !== leader).map((chart) => Plotly.relayout(chart, update)));
  following = false;
}

Promise.all(
  charts.map((chart) => {
    const figure = JSON.parse(chart.nextElementSibling.textContent);
    return Plotly.newPlot(chart, figure.data, figure.layout, options);
  }),
).then(() => {
  for (const chart of overSteps) chart.on("plotly_relayout", (change) => follow(chart, change));
  document.body.classList.add("drawn");
});
