//! Makes command-line options of the SDK's tables, which come from `job.proto`.

use std::ffi::OsStr;
use std::marker::PhantomData;

use clap::builder::{PossibleValue, StringValueParser, TypedValueParser};
use clap::{Arg, ArgAction, ArgMatches, Args, Command, FromArgMatches};
use rackem_client::Submission;
use rackem_client::api::{Container, UpdateJobRequest};
use rackem_client::options::{self, Given, JobOption};

/// The options that one command has.
pub trait Table {
    type Target: Default + 'static;

    fn options() -> impl Iterator<Item = &'static JobOption<Self::Target>>;
}

pub struct OfSubmit;
pub struct OfPlace;
pub struct OfUpdate;
pub struct OfContainer;

impl Table for OfSubmit {
    type Target = Submission;

    fn options() -> impl Iterator<Item = &'static JobOption<Submission>> {
        options::SUBMIT.iter()
    }
}

impl Table for OfPlace {
    type Target = Submission;

    fn options() -> impl Iterator<Item = &'static JobOption<Submission>> {
        options::SUBMIT.iter().filter(|option| option.places)
    }
}

impl Table for OfUpdate {
    type Target = UpdateJobRequest;

    fn options() -> impl Iterator<Item = &'static JobOption<UpdateJobRequest>> {
        options::UPDATE.iter()
    }
}

impl Table for OfContainer {
    type Target = Container;

    fn options() -> impl Iterator<Item = &'static JobOption<Container>> {
        options::CONTAINER.iter()
    }
}

/// Those of a table that were given.
pub struct Options<T> {
    pub given: Given,
    table: PhantomData<T>,
}

impl<T: Table> FromArgMatches for Options<T> {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let values = |name| matches.get_many::<String>(name).map(|values| values.cloned().collect());
        let given = T::options().filter_map(|option| Some((option.name, values(option.name)?)));
        Ok(Options { given: given.collect(), table: PhantomData })
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        self.given.extend(Self::from_arg_matches(matches)?.given);
        Ok(())
    }
}

impl<T: Table> Args for Options<T> {
    fn augment_args(command: Command) -> Command {
        command.args(T::options().map(argument))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

fn argument<T: Default>(option: &'static JobOption<T>) -> Arg {
    let named = Arg::new(option.name).long(option.name).short(option.short).conflicts_with_all(option.conflicts);
    let named = named.help(option.help.trim_end_matches('.')).help_heading(option.heading);
    let named = named.action(if option.is_list { ArgAction::Append } else { ArgAction::Set });
    let named = named.value_parser(Checked(option));
    match option.value_name {
        Some(value_name) => named.value_name(value_name).allow_negative_numbers(true),
        // `=false` undoes a job file's key.
        None => named.value_name("BOOL").num_args(0..=1).require_equals(true).default_missing_value("true"),
    }
}

/// Lets through the text that the option can read.
struct Checked<T: 'static>(&'static JobOption<T>);

impl<T> Clone for Checked<T> {
    fn clone(&self) -> Self {
        Checked(self.0)
    }
}

impl<T: Default> TypedValueParser for Checked<T> {
    type Value = String;

    fn parse_ref(&self, command: &Command, argument: Option<&Arg>, value: &OsStr) -> Result<String, clap::Error> {
        let option = self.0;
        let checked = StringValueParser::new().try_map(move |text| option.check(&text).map(|()| text));
        checked.parse_ref(command, argument, value)
    }

    fn possible_values(&self) -> Option<Box<dyn Iterator<Item = PossibleValue> + '_>> {
        let choices = self.0.choices.iter().map(PossibleValue::new);
        (!self.0.choices.is_empty()).then(|| Box::new(choices) as Box<dyn Iterator<Item = _>>)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_manual_has_every_option() {
        let page = include_str!("../../../../docs/reference/job-options.md");
        let names = OfSubmit::options().map(|option| option.name).chain(OfUpdate::options().map(|option| option.name));
        let is_there = |name: &&str| ["`", " ", "="].iter().any(|after| page.contains(&format!("--{name}{after}")));
        assert_eq!(Vec::from_iter(names.filter(|name| !is_there(name))), [""; 0]);
    }
}
