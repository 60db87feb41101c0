//! Every bound on what the state holds. `docs/reference/limits.md` lists them for users.

use rackem_text::Span;

pub const NODES_PER_JOB: u32 = 10_000;
/// Slurm's limit on the components of a heterogeneous job.
pub const ROLES: usize = 128;
pub const ROLE_NAME_BYTES: usize = 64;
/// About the memory that a role takes, apart from its texts.
pub const ROLE_BYTES: u64 = 512;
pub const TASKS_PER_NODE: u32 = 256;
pub const GPUS_PER_NODE: usize = 64;
/// Below this a task's process cannot even start.
pub const MIN_MEMORY: u64 = 16 << 20;

pub const NAME_BYTES: usize = 256;
pub const PATH_BYTES: usize = 4_095;
/// Reasons, failure messages and faults.
pub const TEXT_BYTES: usize = 1_024;
/// Linux's own limit for one argument or one variable.
pub const ARGUMENT_BYTES: usize = (128 << 10) - 1;
pub const COMMAND_BYTES: usize = 512 << 10;
pub const ENVIRONMENT_BYTES: usize = 1 << 20;
pub const SCRIPT_BYTES: usize = 1 << 20;
pub const CONTAINER_MOUNTS: usize = 256;
/// Names in `--container-env`.
pub const CONTAINER_VARIABLES: usize = 1_024;

/// Unfinished jobs.
pub const LIVE_JOBS: usize = 2_000_000;
/// The commands, paths and node lists of the unfinished jobs.
pub const SPEC_BYTES: u64 = 4 << 30;
/// The same, over the tasks that one command makes or changes.
pub const ARRAY_BYTES: u64 = 256 << 20;
/// An array's tasks, times the jobs that it depends on.
pub const CONDITIONS: usize = 100_000;
/// The open conditions of one user's unfinished jobs. Jobs with the same dependency count once, and those with one
/// condition not at all.
pub const USER_CONDITIONS: usize = 1_000_000;
/// About the memory that an open condition takes.
pub const CONDITION_BYTES: u64 = 96;
/// The steps of the search for a cycle that an update would make.
pub const CYCLE_SEARCH: usize = 200_000;
/// Finished jobs that stay in the state, where they can be requeued. Older ones are only history.
pub const FINISHED_JOBS: usize = 2_000;
/// A job's older attempts are forgotten.
pub const ATTEMPTS_KEPT: usize = 100;
/// So are an attempt's older sizes, and the launches that its segments have ended.
pub const SIZES_KEPT: usize = 100;
pub const PAST_LAUNCHES_KEPT: usize = 100;
/// Of the nodes that a segment has lost, or could not start on, in a row.
pub const MISHAPS_KEPT: usize = 16;

/// A request key is remembered for this long, unless [`REQUEST_KEYS`] newer ones push it out.
pub const REQUEST_WINDOW: Span = Span::days(1);
pub const REQUEST_KEYS: usize = 2_000_000;

/// Each user's notifications that wait to be sent. Another drops the oldest.
pub const USER_NOTIFICATIONS: usize = 1_000;
/// While all users together have this many, no mailbox grows beyond [`ASSURED_NOTIFICATIONS`].
pub const NOTIFICATIONS: usize = 50_000;
pub const ASSURED_NOTIFICATIONS: usize = 10;
pub const MAIL_USER_BYTES: usize = 254;

pub const PARTITIONS: usize = 64;
pub const RULES: usize = 1_000;
pub const BOOKINGS: usize = 1_000;
/// Named by one booking.
pub const BOOKING_USERS: usize = 1_000;
pub const BUDGETS: usize = 5_000;
pub const BUDGET_DEPTH: usize = 8;
pub const SHARE: u64 = 1_000_000_000;
pub const DEBUG_NODES: u32 = 64;
/// Past outages of nodes, for reports. The oldest are forgotten first.
pub const OUTAGES: usize = 100_000;
/// Removed nodes, for reports. The oldest are forgotten first.
pub const REMOVED_NODES: usize = 10_000;
/// Times that a partition was closed, for reports. The oldest are forgotten first.
pub const CLOSURES: usize = 1_000;
/// Past repairs, for reports.
pub const PAST_REPAIRS: usize = 100_000;
/// The repairs that a node remembers, to tell a repeat offender.
pub const REPAIRS_COUNTED: u32 = 100;
/// Panels of witnesses that silent nodes may still go by. With this many, no witness is replaced.
pub const PANELS: usize = 16;
pub const GROUP_CHECKS: usize = 16;
/// Of a group check's command.
pub const GROUP_CHECK_BYTES: usize = 16 << 10;
pub const MAX_TEST_TIME: Span = Span::minutes(8 * 60);
/// Operators' requests for group checks that have not ended.
pub const CHECK_REQUESTS: usize = 100;
/// Investigations that have ended are kept for this long, unless so many newer ones push them out.
pub const INVESTIGATION_MEMORY: Span = Span::minutes(60);
pub const PAST_INVESTIGATIONS: usize = 200;
/// What a test's record says of its failure.
pub const TEST_NOTE_BYTES: usize = 300;
/// The kinds of group whose figures are remembered, and the figures of each.
pub const BASELINES: usize = 256;
pub const FIGURES_KEPT: usize = 32;
/// A node remembers so many jobs' crashes, for so long.
pub const CRASHES_KEPT: usize = 16;
pub const CRASH_MEMORY: Span = Span::days(28);
/// The crash of a larger gang counts only against the node on which it began.
pub const NODES_MARKED: usize = 32;
/// For each node.
pub const TROUBLES: usize = 16;
/// A failed task's last lines.
pub const LAST_LINES_BYTES: usize = 2_048;
/// For each segment.
pub const SPARES: u32 = 64;
pub const MAX_ATTEMPTS: u32 = 1_000_000;
pub const MAX_START_TIMEOUT: Span = Span::minutes(8 * 60);

pub const MIN_FENCE: Span = Span::secs(1);
pub const MAX_JOIN_LIFETIME: Span = Span::days(7);
pub const MIN_CERTIFICATE_LIFETIME: Span = Span::secs(10);
/// Of nodes and login hosts, the revoked included.
pub const CERTIFICATES: usize = 250_000;
/// For hosts, in a rotation of the CA. The old key is good until then.
pub const LONGEST_ROTATION_WAIT: Span = Span::days(1);
/// A join token's hostlist.
pub const INVITATION_BYTES: usize = 64 << 10;
pub const TOKENS: usize = 100_000;
/// A user's tokens from login hosts, and again those from OpenID Connect. Another takes the place of one.
pub const LOGINS: usize = 32;
pub const DISABLED_USERS: usize = 5_000;
/// The names of the members of all the Unix groups that the configuration names.
pub const UNIX_GROUP_BYTES: usize = 1 << 20;
/// An expired token is known for this long, so that its holder is told what is wrong.
pub const EXPIRED_TOKENS_KEPT: Span = Span::days(30);
