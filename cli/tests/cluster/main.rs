//! The built binary, tried from outside on local clusters of real processes.

mod access;
mod arrays;
mod bad_input;
mod discovery;
mod examples;
mod failures;
mod fence;
mod gangs;
mod harness;
mod health;
mod https;
mod local;
mod members;
mod output;
mod placement;
mod probe;
mod recovery;
mod replication;
mod report;
mod restore;
mod sandbox;
mod sharing;
mod simulate;
mod site;
mod stalls;
