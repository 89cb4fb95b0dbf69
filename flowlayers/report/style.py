"""The report's colours and style sheet."""

SERIES = ("#2563b0", "#d9620f", "#17865f", "#a64ca6", "#8a7400", "#56616f")
RIGHT, WRONG = (30, 84, 160), (190, 48, 36)

STYLE = """
:root { color-scheme: light; --ink: #1b2430; --faint: #5b6675; --rule: #dfe3e9; }
* { box-sizing: border-box; }
body { max-width: 1210px; margin: 0 auto; padding: 28px 20px; background: #f4f5f7; color: var(--ink);
  font: 14px/1.45 system-ui, sans-serif; overflow-wrap: break-word; print-color-adjust: exact; }
h1 { margin: 0; font-size: 28px; line-height: 1.2; }
h2 { margin: 0 0 4px; font-size: 18px; }
h3 { margin: 0 0 4px; font-size: 14px; }
p { margin: 4px 0 12px; }
figure, dd { margin: 0; }
small, dt, .note { color: var(--faint); }
p + p { margin-top: -8px; }
.alert { padding: 8px 12px; margin-top: 10px; border-left: 4px solid #d99a0f; background: #fdf3d9; }
.wrong { color: #b02c21; }
dl { display: flex; flex-wrap: wrap; gap: 12px; margin: 16px 0; }
dl div, section { border: 1px solid var(--rule); border-radius: 8px; background: white; }
dl div { flex: 1 1 auto; min-width: 120px; padding: 10px 16px; }
dd { font-size: 22px; font-weight: 600; }
nav { display: flex; flex-wrap: wrap; gap: 2px 20px; }
a { color: #2563b0; text-decoration: none; }
a:hover { text-decoration: underline; }
section { margin-top: 16px; padding: 18px 24px 20px; }
.omitted { display: flex; flex-wrap: wrap; gap: 0 16px; align-items: baseline; padding: 10px 24px; background: none; }
.omitted > * { min-width: 0; margin: 0; font-size: 14px; }

.scroll { overflow: auto; }
.long { max-height: 485px; }
.wide { max-width: 100%; overflow-x: auto; }
table { width: 100%; border-collapse: collapse; font-variant-numeric: tabular-nums; }
th, td { padding: 5px 10px; border-bottom: 1px solid var(--rule); text-align: left; }
th { position: sticky; top: 0; background: white; color: var(--faint); font-weight: 500; }
td svg { vertical-align: middle; }
td.text { max-width: 300px; }
.charts td.text { max-width: 130px; }
.charts th, .charts td { padding-inline: 5px; }
.charts .long { max-height: 400px; }
.number { text-align: right; white-space: nowrap; }
.bars { width: 34%; min-width: 120px; }
.bar { display: flex; height: 14px; }
.key { display: inline-block; max-width: 100%; margin-right: 14px; color: var(--faint); }
.key b { color: var(--ink); }
.key i { display: inline-block; width: 10px; height: 10px; margin-right: 5px; border-radius: 2px;
  outline: 1px solid var(--edge, transparent); }
i { background: var(--color); }
.busy, .forward { --color: #2563b0; }
.backward { --color: #8fb6e6; }
.starved { --color: #eba63c; }
.blocked { --color: #c5ccd6; }

svg text { fill: var(--faint); font-size: 12px; }
.charts { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(320px, 100%), 1fr)); gap: 20px 24px; }
.charts > * { display: flex; flex-direction: column; min-width: 0; }
.charts svg { width: 100%; height: auto; margin-top: auto; }
.grid { stroke: var(--rule); }
polyline { fill: none; stroke: var(--color); stroke-width: 1.8; stroke-linejoin: round; }
polygon { fill: var(--color); opacity: 0.18; }
circle { fill: var(--color); }
.histogram { fill: #2563b0; }

.pair { display: flex; flex-wrap: wrap; gap: 16px 32px; align-items: flex-end; }
.pair > :last-child { flex: 1 1 320px; min-width: 0; }
.cell rect { stroke: var(--rule); }
.cell text { text-anchor: middle; fill: var(--ink); }
.cell .light { fill: white; }
.matrix { width: 100%; border: 1px solid var(--rule); image-rendering: pixelated; }
.cards { display: grid; grid-template-columns: repeat(auto-fill, minmax(124px, 1fr)); gap: 16px 14px; font-size: 12px; }
.cards img { display: block; width: 100%; aspect-ratio: 1; margin-bottom: 4px; border-radius: 4px; object-fit: contain;
  background: #f4f5f7; image-rendering: pixelated; }
.masks { grid-template-columns: repeat(auto-fill, minmax(min(330px, 100%), 1fr)); }
.twins { grid-template-columns: repeat(auto-fill, minmax(min(250px, 100%), 1fr)); margin-bottom: 16px; }
.masks figure > div, .twins > div { display: grid; grid-auto-flow: column; grid-auto-columns: minmax(0, 1fr);
  gap: 4px; }
.plots { margin-top: 16px; }
.dots { opacity: 0.55; }
figcaption > * { display: block; overflow-wrap: anywhere; }
.tiles { display: flex; flex-wrap: wrap; gap: 10px; }
.tiles img { width: 60px; height: 60px; object-fit: contain; image-rendering: pixelated; }

.parts { display: flex; flex-wrap: wrap; gap: 24px; justify-content: space-evenly; }
.parts figure { flex-basis: var(--least); overflow-x: auto; }
.parts svg { width: 100%; min-width: var(--least); height: auto; }
.link { fill: none; stroke: #7c8796; stroke-width: 1.3; }
.arrow { fill: #7c8796; }
.box rect { fill: var(--color); stroke: var(--edge); }
.box text { font-size: 11px; }
.box .name { fill: var(--ink); font-weight: 600; }
.input { --color: #e2f4ea; --edge: #5aa67f; }
.learned { --color: #e3edfa; --edge: #6d9bd4; }
.plain { --color: #f4f5f7; --edge: #aab2be; }
.metric { --color: #fdeedd; --edge: #dc9a55; }
.earlier { --color: white; --edge: #aab2be; stroke-dasharray: 4 3; }

@media print { body { background: none; } nav, .long + small { display: none; } div.long.scroll { max-height: none; } }
""" + "".join(f".series{number} {{ --color: {color}; }}\n" for number, color in enumerate(SERIES))
