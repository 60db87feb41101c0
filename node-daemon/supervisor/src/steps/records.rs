//! On an attempt's first node: when each step began, and how it ended.

use std::collections::{BTreeMap, VecDeque};
use std::time::SystemTime;

use rackem_proto::STEP_RECORD_BYTES;
use rackem_proto::api::{StepEnd, StepRecord, Usage};

/// A shell's status for SIGTERM.
const TERMINATED: u32 = 143;

#[derive(Default)]
pub struct Records {
    /// By key.
    running: BTreeMap<String, StepRecord>,
    /// The last to have ended, the oldest first.
    ended: VecDeque<StepRecord>,
    bytes: usize,
}

impl Records {
    pub fn begin(&mut self, key: &str, record: &StepRecord) {
        let begun = || StepRecord { started_at: Some(SystemTime::now().into()), ..record.clone() };
        self.running.entry(key.to_owned()).or_insert_with(begun);
    }

    pub fn note_usage(&mut self, key: &str, usage: Option<Usage>) {
        if let Some(record) = self.running.get_mut(key) {
            record.usage = usage;
        }
    }

    pub fn end(&mut self, key: &str, end: &StepEnd) {
        let Some(record) = self.running.remove(key) else { return };
        let ended_at = Some(SystemTime::now().into());
        let record = StepRecord { ended_at, status: end.status, out_of_memory: end.out_of_memory, ..record };
        self.bytes += record.counted_bytes();
        self.ended.push_back(record);
        while self.bytes > STEP_RECORD_BYTES && self.ended.len() > 1 {
            self.bytes -= self.ended.pop_front().map_or(0, |oldest| oldest.counted_bytes());
        }
    }

    /// The attempt has been stopped under them.
    pub fn end_all(&mut self) {
        for key in Vec::from_iter(self.running.keys().cloned()) {
            self.end(&key, &StepEnd { status: TERMINATED, ..StepEnd::default() });
        }
    }

    /// By number.
    pub fn list(&self) -> Vec<StepRecord> {
        let mut all = Vec::from_iter(self.ended.iter().chain(self.running.values()).cloned());
        all.sort_by_key(|record| record.step);
        all
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_step_that_runs_outlasts_any_number_that_have_ended() {
        let mut records = Records::default();
        for step in 0..2_000 {
            records.begin(&step.to_string(), &StepRecord { step, name: "python".into(), ..Default::default() });
            if step > 0 {
                records.end(&step.to_string(), &StepEnd::default());
            }
        }
        records.end_all();
        let kept = records.list();
        assert_eq!((kept[0].step, kept[0].status, kept[kept.len() - 1].step), (0, TERMINATED, 1_999));
        assert!((300..500).contains(&kept.len()), "{}", kept.len());
    }
}
