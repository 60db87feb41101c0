//! The names of actions and of events. Scripts match on them, so none may change.

use rackem_state::command::Note;

macro_rules! words {
    ($(#[$doc:meta])* $name:ident { $($variant:ident = $word:literal,)* }) => {
        $(#[$doc])*
        #[derive(Debug, Clone, Copy, PartialEq, Eq)]
        pub enum $name { $($variant,)* }

        impl $name {
            pub const WORDS: &[&str] = &[$($word,)*];

            pub fn word(self) -> &'static str {
                Self::WORDS[self as usize]
            }
        }
    };
}

words! {
    /// What a person did.
    Deed {
        Submit = "job.submit",
        Cancel = "job.cancel",
        Hold = "job.hold",
        Release = "job.release",
        Requeue = "job.requeue",
        Update = "job.update",
        Signal = "job.signal",
        Exec = "job.exec",
        PortForward = "job.port_forward",
        Drain = "node.drain",
        Resume = "node.resume",
        ConfirmDead = "node.confirm_dead",
        Reboot = "node.reboot",
        RemoveNode = "node.remove",
        CheckNodes = "node.check",
        Book = "reservation.create",
        Unbook = "reservation.delete",
        Configure = "config.apply",
        SetShares = "budget.set",
        ApplyTopology = "topology.apply",
        ResetTopology = "topology.reset",
        RefreshTopology = "topology.refresh",
        GenerateTopology = "topology.generate",
        CreateToken = "token.create",
        RevokeToken = "token.revoke",
        BindToken = "token.bind",
        Login = "token.login",
        UseLink = "token.use_link",
        SignOut = "token.sign_out",
        DisableUser = "user.disable",
        EnableUser = "user.enable",
        Enrol = "certificate.enrol",
        RevokeCertificates = "certificate.revoke",
        Found = "cluster.init",
        AddController = "cluster.add",
        RemoveController = "cluster.remove",
        Transfer = "cluster.transfer",
        RotateCa = "cluster.rotate_ca",
        Backup = "cluster.backup",
        Restore = "cluster.restore",
        Recover = "cluster.recover",
    }
}

impl Deed {
    /// For one that is no command of the state's.
    pub fn note(self, target: impl Into<String>, detail: impl Into<String>) -> Note {
        Note { action: self.word().into(), target: target.into(), detail: detail.into(), ..Note::default() }
    }
}

words! {
    /// What happened.
    Kind {
        JobSubmitted = "job.submitted",
        JobPreparing = "job.preparing",
        JobRunning = "job.running",
        JobStopping = "job.stopping",
        JobRequeued = "job.requeued",
        JobCompleted = "job.completed",
        JobFailed = "job.failed",
        JobCancelled = "job.cancelled",
        JobTimedOut = "job.timed_out",
        JobHeld = "job.held",
        JobReleased = "job.released",
        JobUpdated = "job.updated",
        JobStalled = "job.stalled",
        JobUnstalled = "job.unstalled",
        JobPartStopped = "job.part_stopped",
        JobPartRunning = "job.part_running",
        NodeJoined = "node.joined",
        NodeRebooted = "node.rebooted",
        NodeMoved = "node.moved",
        NodeRemoved = "node.removed",
        NodeReady = "node.ready",
        NodeSuspect = "node.suspect",
        NodeDown = "node.down",
        NodeDraining = "node.draining",
        NodeDrained = "node.drained",
        NodeTrouble = "node.trouble",
        NodeRepair = "node.repair",
        ReservationCreated = "reservation.created",
        ReservationDeleted = "reservation.deleted",
        ReservationEnded = "reservation.ended",
        ConfigChanged = "config.changed",
        TopologyApplied = "topology.applied",
        TopologyReset = "topology.reset",
        TopologyDiscovered = "topology.discovered",
        LeaderElected = "leader.elected",
        ControllerAdded = "controller.added",
        ControllerVoting = "controller.voting",
        ControllerRemoved = "controller.removed",
        ClusterUpgraded = "cluster.upgraded",
        ClusterRestored = "cluster.restored",
    }
}
