//! The phases of a rotation of the CA.

use std::sync::Arc;

use super::RefusalKind::{Conflict, Invalid};
use super::{Change, Refusal};
use crate::command::{AdvanceRotation, ConfirmCa, ProposeCa, RotateCa};
use crate::{CaRotation, CaStage, Role, RotationPhase, limits};

fn moved_on() -> Refusal {
    Conflict.because("the rotation of the CA has moved on")
}

impl Change<'_> {
    pub(super) fn rotate_ca(&mut self, RotateCa { wait }: RotateCa) -> Result<(), Refusal> {
        if wait > limits::LONGEST_ROTATION_WAIT {
            return Err(Invalid.because(format!("a rotation waits for at most {}", limits::LONGEST_ROTATION_WAIT)));
        }
        if let Some(rotation) = self.state.ca_rotation().cloned() {
            self.put_rotation(CaRotation { wait, ..rotation });
            return Ok(());
        }
        // A controller's would yield the new key.
        self.drop_join_tokens();
        self.put_rotation(CaRotation {
            stage: CaStage {
                generation: self.state.ca_stage().generation.saturating_add(1),
                phase: RotationPhase::Sharing,
            },
            fingerprint: None,
            issuing: self.state.issuing_ca(),
            since: self.state.now(),
            wait,
        });
        Ok(())
    }

    pub(super) fn propose_ca(&mut self, ProposeCa { generation, fingerprint }: ProposeCa) -> Result<(), Refusal> {
        let mut rotation = self.state.ca_rotation().cloned().ok_or_else(moved_on)?;
        if rotation.stage.phase != RotationPhase::Sharing || generation <= rotation.stage.generation {
            return Err(moved_on());
        }
        rotation.stage.generation = generation;
        rotation.fingerprint = Some(fingerprint);
        self.put_rotation(rotation);
        Ok(())
    }

    pub(super) fn advance_rotation(&mut self, AdvanceRotation { from }: AdvanceRotation) -> Result<(), Refusal> {
        let mut rotation = self.state.ca_rotation().cloned().ok_or_else(moved_on)?;
        if rotation.stage != from || rotation.fingerprint.is_none() {
            return Err(moved_on());
        }
        rotation.since = self.state.now();
        rotation.stage.phase = match from.phase {
            RotationPhase::Sharing => RotationPhase::Switching,
            RotationPhase::Switching => RotationPhase::Renewing,
            RotationPhase::Renewing => RotationPhase::Retiring,
            RotationPhase::Retiring | RotationPhase::Done => RotationPhase::Done,
        };
        if rotation.stage.phase == RotationPhase::Renewing {
            rotation.issuing = from.generation;
            // Those made so far tell their hosts to trust the old CA.
            self.drop_join_tokens();
        }
        self.put_rotation(rotation);
        Ok(())
    }

    pub(super) fn confirm_ca(&mut self, ConfirmCa { host, generation }: ConfirmCa) -> Result<(), Refusal> {
        if generation != self.state.issuing_ca() {
            return Err(moved_on());
        }
        let known = self.state.certificates.get_mut(&host);
        known.ok_or_else(|| Conflict.because(format!("{host} is not known")))?.ca_generation = generation;
        Ok(())
    }

    fn drop_join_tokens(&mut self) {
        self.drop_tokens(|token| token.caller.role == Role::Joiner);
    }

    fn put_rotation(&mut self, rotation: CaRotation) {
        self.state.header.ca_rotation = Some(Arc::new(rotation));
    }
}
