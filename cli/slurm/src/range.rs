//! `--nodes`: the sizes that it allows, and how far beyond its least a job can go.

use rackem_client::api::JobSpec;
use rackem_console::exit::Outcome;
use rackem_state::limits;
use rackem_text::excerpt;

use super::options::Options;
use super::size::Counts;
use super::values::positive;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct NodeSizes {
    pub least: u32,
    most: u32,
    between: Between,
}

/// The sizes from the least to the most.
#[derive(Debug, Clone, PartialEq, Eq)]
enum Between {
    /// From one size to the next.
    Step(u32),
    /// All of them, in order. Their gaps differ.
    List(Vec<u32>),
}

impl NodeSizes {
    /// `4`, `2-8`, `16-64:16` or `16,32,64`.
    pub fn parse(text: &str) -> Result<NodeSizes, String> {
        let sizes = if text.contains(',') { NodeSizes::list(text) } else { NodeSizes::range(text) };
        sizes.ok_or_else(|| format!("{:?} is not a number of nodes, such as 4 or 2-8", excerpt(text, 40)))
    }

    fn range(text: &str) -> Option<NodeSizes> {
        let (range, step) = text.split_once(':').filter(|(range, _)| range.contains('-')).unwrap_or((text, "1"));
        let (least, most) = range.split_once('-').unwrap_or((range, range));
        let (least, most, step) = (positive(least).ok()?, positive(most).ok()?, positive(step).ok()?);
        Some(NodeSizes { least, most: most - most.checked_sub(least)? % step, between: Between::Step(step) })
    }

    fn list(text: &str) -> Option<NodeSizes> {
        let mut sizes: Vec<u32> = text.split(',').map(|size| positive(size).ok()).collect::<Option<_>>()?;
        sizes.sort_unstable();
        sizes.dedup();
        let mut gaps = sizes.windows(2).map(|pair| pair[1] - pair[0]);
        let step = gaps.next().filter(|first| gaps.all(|gap| gap == *first));
        let (least, most) = (*sizes.first()?, *sizes.last()?);
        Some(NodeSizes { least, most, between: step.map_or(Between::List(sizes), Between::Step) })
    }

    /// The least size that has so many nodes, or else the most.
    pub fn at_least(&self, nodes: u32) -> u32 {
        let nodes = nodes.clamp(self.least, self.most);
        match &self.between {
            Between::Step(step) => self.least + (nodes - self.least).next_multiple_of(*step),
            Between::List(sizes) => sizes[sizes.partition_point(|size| *size < nodes)],
        }
    }

    /// The largest size within so many nodes, or else the least.
    pub fn at_most(&self, nodes: u32) -> u32 {
        let nodes = nodes.clamp(self.least, self.most);
        match &self.between {
            Between::Step(step) => nodes - (nodes - self.least) % step,
            Between::List(sizes) => sizes[sizes.partition_point(|size| *size <= nodes) - 1],
        }
    }

    pub fn allows(&self, nodes: u32) -> bool {
        self.at_least(nodes) == nodes
    }
}

/// The most nodes for a job whose `spec` has the least, if it can use more. `listed` is the length of `--nodelist`.
pub fn most_nodes(options: &Options, counts: &Counts, spec: &JobSpec, listed: u32) -> Outcome<Option<u32>> {
    let Some(given) = options.get("nodes") else { return Ok(None) };
    let (sizes, least) = (given.parse(NodeSizes::parse)?, spec.nodes());
    // Every node is sized for its share of a total, so more nodes would take more than was asked for.
    let has_a_total = counts.tasks.is_some() || counts.gpus.is_some() || counts.hosts().is_some();
    let needs_one_size = options.has("use-min-nodes switches") || spec.spares > 0;
    if has_a_total || needs_one_size || sizes.most <= least {
        return Ok(None);
    }
    let segment = spec.segment.unwrap_or(1).max(1);
    if segment > least || !matches!(sizes.between, Between::Step(step) if segment.is_multiple_of(step)) {
        given.warn(format_args!("the job gets {least}, since sizes can only go up by one --segment at a time"));
        return Ok(None);
    }
    let to_choose_from = if listed > least { listed } else { limits::NODES_PER_JOB };
    let most = sizes.most.min(to_choose_from);
    Ok(Some(most - most % segment).filter(|most| *most > least))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::options;

    #[test]
    fn a_count_is_rounded_to_a_size_that_is_allowed() {
        for (text, up, down) in [
            ("2-8", [2, 3, 4, 5, 8], [2, 3, 4, 5, 8]),
            ("2-9:3", [2, 5, 5, 5, 8], [2, 2, 2, 5, 8]),
            ("8,2,4", [2, 4, 4, 8, 8], [2, 2, 4, 4, 8]),
            ("4,4", [4; 5], [4; 5]),
        ] {
            let (sizes, counts) = (NodeSizes::parse(text).unwrap(), [1, 3, 4, 5, 9]);
            assert_eq!(counts.map(|nodes| sizes.at_least(nodes)), up, "{text}");
            assert_eq!(counts.map(|nodes| sizes.at_most(nodes)), down, "{text}");
        }
    }

    #[test]
    fn a_job_can_grow_only_through_sizes_that_are_allowed() {
        for (flags, least, segment, listed, expected) in [
            ("-N2-8", 2, None, 0, Some(8)),
            ("-N2-9", 2, Some(2), 0, Some(8)),
            ("-N2-8 --ntasks-per-node=4", 2, None, 5, Some(5)),
            ("-N2-8 -n8", 2, None, 0, None),
            ("-N2-8 --use-min-nodes", 2, None, 0, None),
            ("-N16-70:16", 16, Some(16), 0, Some(64)),
            ("-N16-64:16", 16, None, 0, None),
            ("-N48,16,32", 16, Some(16), 0, Some(48)),
            ("-N16,32,64", 16, Some(16), 0, None),
        ] {
            let options = options::of(&format!("sbatch {flags}")).unwrap();
            let (counts, spec) =
                (Counts::read(&options).unwrap(), JobSpec { nodes: Some(least), segment, ..Default::default() });
            assert_eq!(counts.nodes.as_ref().unwrap().least, least, "{flags}");
            assert_eq!(most_nodes(&options, &counts, &spec, listed).unwrap(), expected, "{flags}");
        }
        for bad in ["", "8-2", "2-8:0", "4:2", "2,", "2,4-8", "2-"] {
            assert!(NodeSizes::parse(bad).is_err(), "{bad}");
        }
    }
}
