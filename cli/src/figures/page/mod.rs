//! A simulation, or a comparison of several, as one HTML page, which loads nothing and has no script.

mod bars;
mod plot;
mod series;

use rackem_accounting::{Grouping, Query, Record, Row, Summary};
use rackem_text::printable;

use self::series::Series;
use super::comparison::{self, Column};
use crate::figures::{self, Grid, Kind, Sheet};
use rackem_console::show::or_dash;

/// Someone else's text, safe in an element or an attribute.
fn escape(text: &str) -> String {
    printable(text).replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;").replace('"', "&quot;")
}

fn table((header, rows): Grid) -> String {
    let row = |cells: &[String]| {
        format!("<tr>{}</tr>\n", cells.iter().map(|cell| format!("<td>{}</td>", escape(cell))).collect::<String>())
    };
    let header: String = header.iter().map(|heading| format!("<th>{heading}</th>")).collect();
    let rows: String = rows.iter().map(|cells| row(cells)).collect();
    format!("<div class=\"wide\"><table><tr>{header}</tr>\n{rows}</table></div>\n")
}

fn facts(facts: &[(&str, String)]) -> String {
    let items: String =
        facts.iter().map(|(label, fact)| format!("<dt>{label}</dt><dd>{}</dd>\n", escape(fact))).collect();
    format!("<dl>{items}</dl>\n")
}

fn headlines(of: &Summary) -> String {
    let (percent, duration) = (figures::percent, figures::duration);
    let tiles = [
        (of.occupancy_pct.map(percent), "occupancy"),
        (of.owed_pct.map(percent), "of owed hours delivered"),
        (of.waits.debug.p90_s.map(duration), "p90 wait of debug jobs"),
        (of.waits.gang.p90_s.map(duration), "p90 wait of gangs"),
        (of.lost_pct.map(percent), "of GPU time lost"),
    ];
    let tiles = tiles.map(|(figure, label)| format!("<div><b>{}</b>{label}</div>", or_dash(figure)));
    format!("<div class=\"tiles\">{}</div>\n", tiles.concat())
}

/// Each section's title and explanation.
const SECTIONS: [(&str, &str); 4] = [
    ("Occupancy", "The part of the cluster's GPUs that jobs held. A gang has 32 nodes or more."),
    (
        "Idle trays",
        "Trays with no job while some job waited. Stranded ones lie in a block with too few for any waiting job.",
    ),
    (
        "Waits by size",
        "From submit to first start, on a logarithmic scale. A job that never started counts until the end. \
         A debug job has at most 2 nodes and a lease of up to 15 minutes, and a giant a quarter of the cluster or more.",
    ),
    (
        "Usage against budget",
        "In GPU hours. Each hour, a team is owed the lesser of its budget and what its charged jobs ask for.",
    ),
];

/// One simulation's plots and tables for each of [`SECTIONS`].
fn plots(record: &Record, summary: &Summary, accounts: &[Row]) -> [String; 4] {
    let query = Query::after_warm_up(record);
    let (series, sizes) = (Series::of(record, query.since()), query.rows(&Grouping::Size));
    let grid = |kind, rows| table(Sheet::new(kind, rows).to_grid());
    [
        series.occupancy(),
        series.idle_trays(),
        [bars::waits(&sizes), grid(Kind::Size, &sizes), table(figures::waits(&summary.waits))].concat(),
        [bars::usage(accounts), grid(Kind::Account, accounts)].concat(),
    ]
}

fn sections(bodies: [String; 4]) -> String {
    let section =
        |((title, explanation), body)| format!("<section><h2>{title}</h2>\n<p>{explanation}</p>\n{body}</section>\n");
    SECTIONS.into_iter().zip(bodies).map(section).collect()
}

/// `summary` and `accounts` are those of the record after its warm-up.
pub fn render(heading: &[(&str, String)], record: &Record, summary: &Summary, accounts: &[Row]) -> String {
    let plots = sections(plots(record, summary, accounts));
    document(&[facts(heading), headlines(summary), facts(&figures::facts(summary)), plots])
}

/// The table of all policies, and then each kind of plot for one policy after another.
pub fn render_comparison(heading: &[(&str, String)], columns: &[Column]) -> String {
    let mut bodies: [String; 4] = Default::default();
    for column in columns {
        for (body, plot) in bodies.iter_mut().zip(plots(column.record, column.summary, column.accounts)) {
            *body += &format!("<h3>{}</h3>\n{plot}", column.policy);
        }
    }
    document(&[facts(heading), table(comparison::to_grid(columns)), sections(bodies)])
}

fn document(body: &[String]) -> String {
    format!(
        "<!doctype html>\n<html lang=\"en\">\n<meta charset=\"utf-8\">\n\
         <meta name=\"viewport\" content=\"width=device-width, initial-scale=1\">\n\
         <title>rackem simulation</title>\n<style>\n{}</style>\n<main>\n<h1>rackem simulation</h1>\n{}</main>\n</html>\n",
        include_str!("style.css"),
        body.concat()
    )
}

#[cfg(test)]
mod tests {
    use rackem_accounting::{Job, Node, Run};
    use rackem_state::Time;

    use super::*;

    #[test]
    fn any_record_makes_a_page_with_no_foreign_markup() {
        let node = Node { name: "n".parse().unwrap(), block: "r".parse().unwrap(), gpus: 4, joined: Time(0) };
        for end in [0, 1_000, 86_400_000, 315_360_000_000].map(Time) {
            let run = Run { stop: end, end, nodes: vec![0], ..Run::default() };
            let job = Job { account: "<script>\"&".into(), nodes: 1, gpus: 4, runs: vec![run], ..Job::default() };
            let record = Record { end, nodes: vec![node.clone()], jobs: vec![job], ..Record::default() };
            let query = Query::after_warm_up(&record);
            let page =
                render(&[("Workload", "<img>".into())], &record, &query.summary(), &query.rows(&Grouping::Account));
            assert!(page.contains("&lt;script&gt;&quot;&amp;") && page.matches("<svg").count() == 4, "{page}");
            assert!(["<script", "<img", "NaN", "inf", "//"].iter().all(|bad| !page.contains(bad)), "{page}");
        }
    }
}
