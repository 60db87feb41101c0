//! `why` and `capacity`.

use clap::{Args, value_parser};
use rackem_client::JobRef;
use rackem_client::api::{BlockCapacity, GetWhyResponse, TrayState};
use rackem_text::{Span, excerpt};
use serde_json::json;

use crate::Reading;
use rackem_console::exit::Outcome;
use rackem_console::show;

#[derive(Args)]
pub struct Why {
    /// A job, or a task of an array, such as 12_3
    id: JobRef,
    #[command(flatten)]
    reading: Reading,
}

impl Why {
    pub async fn run(self) -> Outcome {
        let client = self.reading.reach.client()?;
        let id = client.job_id(self.id).await?;
        let why = show::fresh(client.why(id).await?);
        let GetWhyResponse {
            reason,
            blocking_jobs,
            starts_by,
            reserved_nodes,
            would_start_with_segment,
            free_by_block,
            standing,
            promised_by,
            preempted_by,
            stalled_since,
            ..
        } = &why;
        let state = show::word(why.state().as_str_name(), "JOB_STATE_");
        let reason = reason.clone().unwrap_or_else(|| format!("the job is {state}"));
        if self.reading.json {
            let free: Vec<_> = free_by_block.iter().map(|one| json!({"block": one.block, "free": one.free})).collect();
            return Ok(show::json(&json!({
                "id": id, "state": state, "reason": reason, "blocking_jobs": blocking_jobs, "starts_by": show::time(*starts_by),
                "would_start_with_segment": would_start_with_segment, "reserved_nodes": reserved_nodes, "free_by_block": free,
                "standing": standing.iter().map(crate::commands::sharing::standings::to_json).collect::<Vec<_>>(),
                "promised_by": show::time(*promised_by), "preempted_by": preempted_by,
                "stalled": stalled_since.is_some(), "stalled_since": show::time(*stalled_since),
            }))?);
        }
        let list = |items: Vec<String>| (!items.is_empty()).then(|| excerpt(&items.join(", "), 600));
        let start = show::moment(*starts_by).map(|at| {
            let wait = Span::secs((at.as_second() - jiff::Timestamp::now().as_second()).max(0) as u64);
            format!("{at:.0} (in {wait})")
        });
        let unknown = reserved_nodes
            .as_ref()
            .map(|_| "not known: it waits for a job with no time limit, or for a silent node".to_owned());
        let mut fullest = free_by_block.clone();
        fullest.sort_by_key(|one| std::cmp::Reverse(one.free));
        let facts = [
            ("Job", Some(format!("{} ({state})", self.id))),
            ("Reason", Some(reason)),
            ("Stalled since", show::moment(*stalled_since).map(|at| format!("{at:.0}"))),
            ("Preempted by", preempted_by.map(|id| format!("job {id}"))),
            ("Free nodes", list(fullest.iter().map(|one| format!("{} in {}", one.free, one.block)).collect())),
            ("Blocking jobs", list(blocking_jobs.iter().map(u64::to_string).collect())),
            ("Kept for it", reserved_nodes.as_ref().map(|nodes| excerpt(nodes, 600))),
            ("Starts by", start.or(unknown)),
            ("Promised by", show::moment(*promised_by).map(|at| format!("{at:.0}"))),
            ("Would start now", would_start_with_segment.map(|size| format!("with --segment {size}"))),
        ];
        show::table(&[], facts.into_iter().filter_map(|(label, fact)| Some(vec![label.into(), fact?])))?;
        if !standing.is_empty() {
            show::line("")?;
            crate::commands::sharing::standings::tree(standing)?;
        }
        Ok(())
    }
}

#[derive(Args)]
pub struct Capacity {
    /// Only this segment size [default: every size up to a block]
    #[arg(long, value_name = "S", value_parser = value_parser!(u32).range(1..))]
    segment: Option<u32>,
    /// [default: the default one]
    #[arg(short, long, value_name = "NAME")]
    partition: Option<String>,
    #[command(flatten)]
    reading: Reading,
}

const LEGEND: [(TrayState, char, &str); 5] = [
    (TrayState::Free, '.', "free"),
    (TrayState::Shared, '+', "shared"),
    (TrayState::Busy, '#', "busy"),
    (TrayState::SetAside, '~', "set aside"),
    (TrayState::OutOfService, 'x', "out of service"),
];

fn count(block: &BlockCapacity, state: TrayState) -> usize {
    block.trays().filter(|tray| *tray == state).count()
}

impl Capacity {
    pub async fn run(self) -> Outcome {
        let found = show::fresh(self.reading.reach.client()?.capacity(self.partition.as_deref(), self.segment).await?);
        let free: usize = found.blocks.iter().map(|block| count(block, TrayState::Free)).sum();
        if self.reading.json {
            let blocks = found.blocks.iter().map(|block| {
                let mut object = json!({"name": block.name, "size": block.trays.len()});
                LEGEND
                    .iter()
                    .for_each(|(state, _, label)| object[label.replace(' ', "_")] = count(block, *state).into());
                object
            });
            let segments = found
                .segments
                .iter()
                .map(|one| json!({"segment": one.segment, "fit": one.fit, "stranded": one.stranded}));
            return Ok(show::json(
                &json!({"free": free, "blocks": blocks.collect::<Vec<_>>(), "segments": segments.collect::<Vec<_>>()}),
            )?);
        }
        let cell = |tray| LEGEND.iter().find(|(state, ..)| *state == tray).map_or('?', |(_, cell, _)| *cell);
        let racks = found.blocks.iter().map(|block| {
            let picture = excerpt(&block.trays().map(cell).collect::<String>(), 144);
            vec![block.name.clone(), format!("[{picture}]"), count(block, TrayState::Free).to_string()]
        });
        show::table(&["BLOCK", "TRAYS", "FREE"], racks)?;
        show::line(format_args!("\n{}", LEGEND.map(|(_, cell, label)| format!("{cell} {label}")).join("   ")))?;
        if !found.segments.is_empty() {
            show::line("")?;
            let rows = found
                .segments
                .iter()
                .map(|one| [one.segment, one.fit, one.fit * one.segment, one.stranded].map(|n| n.to_string()).into());
            show::table(&["SEGMENT", "FIT NOW", "NODES", "STRANDED"], rows)?;
        }
        Ok(())
    }
}
