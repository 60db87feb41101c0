//! `check`.

use clap::Args;
use rackem_client::api::{FailedTest, GetNodeCheckResponse};
use rackem_console::exit::{Exit, Outcome, REFUSED};
use rackem_console::show::{self, or_dash};
use rackem_text::count;
use rackem_topology::hostlist;
use serde_json::{Value, json};

use crate::Changing;

#[derive(Args)]
#[command(after_help = "It exits with 1 if it finds a bad node or a suspect block.")]
pub struct Check {
    /// Names or hostlists, such as r1t[01-18]
    #[arg(required = true, value_name = "HOSTLIST")]
    nodes: Vec<String>,
    /// Print one JSON document instead of a table
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    changing: Changing,
}

impl Check {
    pub async fn run(self) -> Outcome {
        let nodes = self.nodes.join(",");
        rackem_client::options::forms::hosts(&nodes).map_err(Exit::bad_input)?;
        let found = self.changing.client()?.check_nodes(&nodes).await?;
        let printed = if self.json { show::json(&to_json(&found)) } else { print(&found) };
        printed?;
        match found.bad.is_empty() && found.suspect_blocks.is_empty() {
            true => Ok(()),
            false => Err(Exit::new(REFUSED, "")),
        }
    }
}

fn to_json(found: &GetNodeCheckResponse) -> Value {
    let tests = found.failed_tests.iter().map(|FailedTest { check, round, nodes, result, figure, note }| {
        json!({"check": check, "round": round, "nodes": nodes, "result": result, "figure": figure, "note": note})
    });
    json!({
        "bad": found.bad, "suspect_blocks": found.suspect_blocks, "untested": found.untested, "rounds": found.rounds,
        "failed_tests": Vec::from_iter(tests), "never_passed": found.never_passed,
    })
}

fn print(found: &GetNodeCheckResponse) -> std::io::Result<()> {
    if !found.failed_tests.is_empty() {
        let rows =
            found.failed_tests.iter().cloned().map(|FailedTest { check, round, nodes, result, figure, note }| {
                vec![check, round.to_string(), nodes, result, or_dash(figure), note]
            });
        show::table(&["CHECK", "ROUND", "NODES", "RESULT", "FIGURE", "NOTE"], rows)?;
    }
    let lists = [
        ("Bad", &found.bad, ""),
        ("Suspect blocks", &found.suspect_blocks, " (a failure repeats there that no node explains)"),
        ("Untested", &found.untested, " (busy, out of reach, or neither cleared nor convicted)"),
    ];
    for (label, names, meaning) in lists.iter().filter(|(_, names, _)| !names.is_empty()) {
        show::line(format_args!("{label}: {}{meaning}", hostlist::compress(*names)))?;
    }
    for check in &found.never_passed {
        show::line(format_args!("No test of {check} passed, so the check itself may be broken."))?;
    }
    match lists.iter().all(|(_, names, _)| names.is_empty()) {
        true => show::line(format_args!("Every node has passed, in {}.", count(found.rounds, "round"))),
        false => show::line(format_args!("It took {}.", count(found.rounds, "round"))),
    }
}
