"""The style sheet. The parts' colours are mostly from Okabe and Ito's set, which colour-blind readers tell apart."""

STYLE = """
:root {
  color-scheme: light dark;
  --page: #fff; --panel: #f6f7f9; --line: #d8dce2; --ink: #1b1f24; --muted: #59616c;
  --error: #b3261e; --warning: #855600; --note: #0a5fa8; --good: #176b35;
  --removed: #fde9e7; --added: #e2f5e7; --primary: #fff2cf;
  --mono: ui-monospace, SFMono-Regular, Menlo, Consolas, "DejaVu Sans Mono", monospace;
}
@media (prefers-color-scheme: dark) {
  :root {
    --page: #111418; --panel: #1a1f26; --line: #333b46; --ink: #e4e8ee; --muted: #a3acb9;
    --error: #ff8d85; --warning: #edb956; --note: #7cbcf5; --good: #6fd391;
    --removed: #40201f; --added: #15331f; --primary: #3a3015;
  }
}
* { box-sizing: border-box; }
body { margin: 0; background: var(--page); color: var(--ink); font: 15px/1.5 system-ui, sans-serif; }
main { max-width: 1008px; margin: 0 auto; padding: 20px 24px 48px; overflow-wrap: anywhere; }
h1, h3 { display: flex; flex-wrap: wrap; align-items: center; gap: 4px 10px; margin: 0; }
h1 { font-size: 22px; }
h2 { font-size: 16px; margin: 22px 0 8px; }
h3 { font-size: 14px; }
p { margin: 6px 0; }
header p { margin: 0; }
code, .place, .source { font: 13px/1.6 var(--mono); }
code { background: var(--panel); border-radius: 4px; padding: 1px 4px; }
.muted, .place, figcaption, summary, dt { color: var(--muted); }
.lead { font-weight: 600; }
.error { --accent: var(--error); } .warning { --accent: var(--warning); }
.note { --accent: var(--note); } .good { --accent: var(--good); } .plain { --accent: var(--muted); }
.badge { color: var(--accent); border: 1px solid; border-radius: 10px; padding: 0 8px; }
.badge { font-size: 12px; font-weight: 600; }
.banner { background: var(--panel); border-left: 4px solid var(--accent); padding: 6px 12px; margin-top: 12px; }
.card { border: 1px solid var(--line); border-left: 4px solid var(--accent); border-radius: 6px; }
.card { padding: 10px 14px; margin: 10px 0; }
dl { display: grid; grid-template-columns: max-content 1fr; gap: 2px 14px; margin: 6px 0; font-size: 14px; }
dd { margin: 0; }
table { border-collapse: collapse; }
.source { background: var(--panel); border-radius: 4px; margin: 8px 0 4px; padding: 4px 0; overflow-x: auto; }
.source table { width: 100%; }
.source th { width: 1%; padding: 0 6px 0 10px; color: var(--muted); font-weight: 400; text-align: right; }
.source th { white-space: pre; vertical-align: top; user-select: none; }
.text { white-space: pre; margin-right: 16px; }
.label { display: inline-block; color: var(--note); font: 13px system-ui, sans-serif; }
.label code { background: none; padding: 0; }
tr.removed { background: var(--removed); } tr.added { background: var(--added); }
tr.primary { background: var(--primary); }
.charts { display: flex; flex-wrap: wrap; gap: 8px 20px; }
figure { flex: 1 1 320px; margin: 0; }
figcaption { font-size: 13px; }
figcaption b { color: var(--ink); font-size: 14px; margin-right: 8px; }
svg { display: block; width: 100%; }
svg text { fill: var(--muted); font-size: 12px; }
.grid { stroke: var(--line); }
rect { fill: var(--part); }
i { display: inline-block; width: 11px; height: 11px; margin-right: 6px; border-radius: 2px; background: var(--part); }
.parameters { --part: #0072b2; } .gradients { --part: #56b4e9; } .optimizer { --part: #009e73; }
.activations { --part: #e6b800; } .retained { --part: #d55e00; } .temporaries { --part: #cc79a7; }
.workspace { --part: #6d6191; } .other, .unexplained { --part: #7f8791; } .reserved { --part: #9aa3ae80; }
.legend { display: flex; flex-wrap: wrap; gap: 2px 18px; margin: 4px 0; padding: 0; list-style: none; font-size: 13px; }
summary { cursor: pointer; font-size: 13px; }
.figures { overflow-x: auto; font-size: 13px; font-variant-numeric: tabular-nums; }
.figures th, .figures td { padding: 3px 10px; border-bottom: 1px solid var(--line); text-align: right; }
.figures table { white-space: nowrap; }
.figures caption, .parts th, .parts .place { text-align: left; }
.figures caption { padding-top: 8px; font-weight: 600; }
.parts .bar { width: 40%; min-width: 160px; }
.parts th { padding-left: 0; font-weight: 400; }
"""
