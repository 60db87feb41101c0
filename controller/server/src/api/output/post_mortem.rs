//! What a reader gets beside the tasks' own files: a silent node's last lines, and what the stall hook printed.

use rackem_proto::api::read_output_response::Item;
use rackem_state::Failure;

use super::sources::Source;
use super::{Relay, Sent};

impl Relay {
    /// From the leader's memory, or else from the node's failure.
    fn last_lines(&self, source: &Source) -> Option<String> {
        if let Some(kept) = self.office.links.last_lines.of(&source.node, self.id.launch(source.launch)) {
            return Some(kept);
        }
        let job = self.controller.job(&self.controller.state(), self.id.job).ok()?;
        let attempt = job.attempt_numbered(self.id.number)?;
        let of_slice = attempt.slices.at(job.spec.host_of(source.place)).and_then(|slice| slice.failure.as_ref());
        let is_own = |failure: &&Failure| failure.node == source.node && failure.message == Failure::SILENT;
        of_slice.into_iter().chain(&attempt.first_failure).find(is_own).map(|failure| failure.last_lines.clone())
    }

    /// As notices, since they are an excerpt with no place in the output.
    pub(super) async fn tell_last_lines(&self, source: &Source, sent: &Sent) {
        // A reader that has had output from the node was following it, or has been told where it broke off.
        let Some(text) = self.last_lines(source).filter(|_| sent.offsets.is_empty()) else { return };
        let (node, lines) = (&source.node, Vec::from_iter(text.lines()));
        let wanted = self.request.tail_lines.map_or(lines.len(), |most| most.min(lines.len() as u64) as usize);
        if wanted > 0 {
            self.send(Item::Gap(format!("the last lines that {node} sent before it went silent:"))).await;
        }
        for line in &lines[lines.len() - wanted..] {
            self.send(Item::Gap(format!("{node}| {line}"))).await;
        }
    }

    pub(super) async fn relay_stall_hook(&self) {
        let mut has_run = false;
        let sources = self.sources(&self.controller.state());
        for source in sources {
            let mut sent = Sent { offsets: self.resumed(&source), told: Vec::new() };
            if !self.read_node(&source, None, None, &mut sent).await {
                self.send(Item::Gap(format!("{} is not answering", source.node))).await;
            }
            has_run |= !sent.offsets.is_empty();
        }
        if !has_run {
            self.send(Item::Gap(format!("no node has output of a stall hook for attempt {}", self.id.number))).await;
        }
    }
}
