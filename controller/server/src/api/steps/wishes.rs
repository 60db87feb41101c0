//! What a step's nodes are to be told. It is kept whole, so that a node that comes back can be told again.

use rackem_proto::api::{InputChunk, StepControl};
use rackem_proto::node::Steer;
use rackem_proto::{INPUT_WINDOW_BYTES, STEP_SIGNALS};
use tonic::Status;

#[derive(Default)]
pub struct Wishes {
    pub control: StepControl,
    /// Every node has prepared.
    pub go: bool,
    /// Something has gone wrong, so the rest are stopped.
    pub halt: bool,
    /// What not every node has taken yet.
    input: Option<InputChunk>,
}

impl Wishes {
    pub fn control(&mut self, mut control: StepControl) {
        control.signals.drain(..control.signals.len().saturating_sub(STEP_SIGNALS));
        self.control = control;
    }

    /// Whether a step that has no place yet should wait no longer.
    pub fn calls_off(&self) -> bool {
        let StepControl { stop, kill, signals, .. } = &self.control;
        *stop || *kill || signals.iter().any(|one| rackem_text::signal::name(one.signal) == Some("INT"))
    }

    pub fn steer(&self) -> Steer {
        Steer {
            go: self.go,
            control: Some(StepControl { stop: self.control.stop || self.halt, ..self.control.clone() }),
        }
    }

    pub fn add_input(&mut self, chunk: InputChunk) -> Result<(), Status> {
        let input = self.input.get_or_insert(InputChunk { offset: chunk.offset, ..Default::default() });
        if input.offset.checked_add(input.data.len() as u64) != Some(chunk.offset) || chunk.offset > u64::MAX / 2 {
            return Err(Status::invalid_argument("a step's input must come in order"));
        }
        if input.data.len() + chunk.data.len() > INPUT_WINDOW_BYTES {
            return Err(Status::out_of_range(format!(
                "a step's input can be at most {INPUT_WINDOW_BYTES} bytes ahead"
            )));
        }
        input.data.extend(chunk.data);
        input.end |= chunk.end;
        Ok(())
    }

    /// What follows the offset, if there is any news for a node that has had that much and no end.
    pub fn input_after(&self, offset: u64) -> Option<InputChunk> {
        let input = self.input.as_ref()?;
        let offset = offset.max(input.offset);
        let data = input.data.get((offset - input.offset) as usize..)?;
        (!data.is_empty() || input.end).then(|| InputChunk { offset, data: data.to_vec(), end: input.end })
    }

    /// Every node has taken this much. Gives the new offset if that is further than before.
    pub fn forget_input(&mut self, taken: u64) -> Option<u64> {
        let input = self.input.as_mut()?;
        let length = taken.saturating_sub(input.offset).min(input.data.len() as u64);
        input.data.drain(..length as usize);
        input.offset += length;
        (length > 0).then_some(input.offset)
    }
}
