//! What callers prove themselves with, beside stored tokens: hosts' certificates, jobs' own tokens, and the web page's passes.

pub mod attempt_tokens;
mod group_findings;
pub mod hosts;
pub mod keys;
pub mod pass;
pub mod unix_groups;
