#include "record/html.h"

#include <span>

#include "base/text.h"

namespace covey::record {
namespace {

constexpr std::string_view kStyle = R"(
:root { color-scheme: light dark; --ink: #1d2329; --soft: #5d6873; --line: #e1e5e9; --paper: #fff; --panel: #f3f6f8 }
@media (prefers-color-scheme: dark) {
  :root { --ink: #e6eaee; --soft: #9ba6b1; --line: #333b43; --paper: #15191d; --panel: #1f252b }
}
body { font: 15px/1.45 system-ui, sans-serif; color: var(--ink); background: var(--paper); max-width: 1000px;
       margin: 0 auto; padding: 20px 24px 40px; overflow-wrap: anywhere }
h1 { font-size: 24px; margin: 0 } h2 { font-size: 18px; margin: 26px 0 8px } h3 { font-size: 15px; margin: 0 }
p { margin: 4px 0 8px } .soft, th, .legend { color: var(--soft) }
#verdict { font-size: 17px; background: var(--panel); border-left: 4px solid #2a78c5; padding: 12px 16px; margin: 14px 0 }
.charts { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(380px, 100%), 1fr)); gap: 16px 24px }
figure { margin: 0 } svg { width: 100% }
text { font-size: 12px; fill: var(--soft) } .x { text-anchor: middle } .y { text-anchor: end; dominant-baseline: middle }
.grid { stroke: var(--line) } circle { fill: var(--c) }
polyline { fill: none; stroke: var(--c); stroke-width: 2; stroke-linejoin: round }
.c0 { --c: #2a78c5 } .c1 { --c: #e08a1e } .c2 { --c: #c8454f } .c3 { --c: #2f9e78 } .c4 { --c: #8a63c7 } .c5 { --c: #7d8791 }
.legend span { margin-right: 16px; display: inline-block } .legend b { color: var(--ink) }
.legend i { display: inline-block; width: 10px; height: 10px; margin-right: 6px; background: var(--c) }
section { overflow-x: auto }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums }
th, td { text-align: left; font-weight: normal; padding: 4px 16px 4px 0; border-bottom: 1px solid var(--line); white-space: nowrap }
#happenings td:last-child { white-space: normal; width: 100% }
.bar { display: flex; height: 14px; width: 28vw; max-width: 300px } .bar i { background: var(--c) }
)";

}  // namespace

std::string escaped(std::string_view text) {
  std::string html;
  for (const char letter : text) {
    const bool is_markup = std::string_view("&<>\"'").find(letter) != std::string_view::npos;
    html += is_markup ? cat("&#", int{letter}, ";") : std::string(1, letter);
  }
  return html;
}

std::string head_of(std::string_view title) {
  return cat("<!doctype html>\n<html lang=en><meta charset=utf-8><meta name=viewport content='width=device-width'>",
             "<title>", title, " - Covey</title><style>", kStyle, "</style>\n");
}

std::string table_of(const Row& headings, const std::vector<Row>& rows) {
  constexpr std::size_t kMaxRows = 256;
  std::string html = cat("<table><tr><th>", join(headings, "<th>"));
  for (const Row& row : std::span(rows).first(std::min(rows.size(), kMaxRows)))
    html += cat("\n<tr><td>", join(row, "<td>"));
  return cat(html, "</table>",
             rows.size() > kMaxRows ? cat("<p class=soft>And ", rows.size() - kMaxRows, " more.</p>") : "");
}

std::string bar_of(std::initializer_list<double> shares) {
  std::string html = "<div class=bar>";
  for (int colour = 0; const double share : shares)
    html += cat("<i class=c", colour++, " style='width:", fixed(100 * share, 1), "%'></i>");
  return html + "</div>";
}

std::string section(std::string_view id, std::string_view heading, const std::string& body) {
  return cat("<section id=", id, "><h2>", heading, "</h2>", body, "</section>\n");
}

std::string remark(std::string_view text) { return cat("<p class=soft>", text, "</p>"); }

}  // namespace covey::record
