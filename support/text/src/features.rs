//! Nodes' features, and the expressions of `--constraint` that choose among them.

use std::fmt;
use std::str::FromStr;

use serde::{Serialize, Serializer};

use crate::{Error, excerpt};

/// For each node.
pub const MAX_FEATURES: usize = 64;
pub const FEATURE_BYTES: usize = 64;
pub const CONSTRAINT_BYTES: usize = 1_024;
/// Of parentheses.
pub const MAX_DEPTH: usize = 8;

fn is_in_name(c: char) -> bool {
    c.is_ascii_alphanumeric() || "_-.:=+".contains(c)
}

pub fn check_feature(name: &str) -> Result<(), Error> {
    if (1..=FEATURE_BYTES).contains(&name.len()) && name.chars().all(is_in_name) {
        return Ok(());
    }
    let name = excerpt(name, 80);
    Err(Error(format!("{name:?} is not a feature: write 1 to {FEATURE_BYTES} letters, digits and _-.:=+")))
}

/// A node's features, sorted and each once.
pub fn settle(mut features: Vec<String>) -> Result<Vec<String>, Error> {
    features.sort_unstable();
    features.dedup();
    if features.len() > MAX_FEATURES {
        return Err(Error(format!(
            "a node can have at most {MAX_FEATURES} features, and {} are given",
            features.len()
        )));
    }
    features.iter().try_for_each(|name| check_feature(name))?;
    Ok(features)
}

/// What each of a job's nodes must have. As in Slurm, it is read from left to right: `a|b&c` is `(a|b)&c`.
///
/// The log holds it as text, so what a text means can never change.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Constraint {
    first: Term,
    rest: Vec<(Operator, Term)>,
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
enum Term {
    Feature(String),
    Group(Box<Constraint>),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Operator {
    And,
    Or,
}

impl Constraint {
    pub fn is_met_by(&self, features: &[String]) -> bool {
        self.rest.iter().fold(self.first.is_met_by(features), |so_far, (operator, term)| match operator {
            Operator::And => so_far && term.is_met_by(features),
            Operator::Or => so_far || term.is_met_by(features),
        })
    }

    pub fn is_one_feature(&self) -> bool {
        self.rest.is_empty() && matches!(self.first, Term::Feature(_))
    }
}

impl Term {
    fn is_met_by(&self, features: &[String]) -> bool {
        match self {
            Term::Feature(name) => features.contains(name),
            Term::Group(group) => group.is_met_by(features),
        }
    }
}

impl FromStr for Constraint {
    type Err = Error;

    fn from_str(text: &str) -> Result<Constraint, Error> {
        if text.len() > CONSTRAINT_BYTES {
            return Err(Error(format!("it has {} bytes, and the limit is {CONSTRAINT_BYTES}", text.len())));
        }
        let unsupported = [(&['[', ']'][..], "brackets"), (&['*'], "counts"), (&['!'], "negations")];
        if let Some((_, what)) = unsupported.into_iter().find(|(signs, _)| text.contains(*signs)) {
            return Err(Error(format!(
                "{what} are not supported: every node must meet the whole constraint, such as a&b or a&(b|c)"
            )));
        }
        let mut parser = Parser { rest: text };
        let constraint = parser.expression(0)?;
        match parser.rest.is_empty() {
            true => Ok(constraint),
            false => Err(parser.expected("& or |")),
        }
    }
}

struct Parser<'a> {
    rest: &'a str,
}

impl Parser<'_> {
    fn expression(&mut self, depth: usize) -> Result<Constraint, Error> {
        let mut constraint = Constraint { first: self.term(depth)?, rest: Vec::new() };
        while let Some(operator) = self.operator() {
            constraint.rest.push((operator, self.term(depth)?));
        }
        Ok(constraint)
    }

    fn operator(&mut self) -> Option<Operator> {
        if self.take('&') || self.take(',') {
            return Some(Operator::And);
        }
        self.take('|').then_some(Operator::Or)
    }

    fn term(&mut self, depth: usize) -> Result<Term, Error> {
        if self.take('(') {
            return self.group(depth + 1);
        }
        let (name, rest) = self.rest.split_at(self.rest.find(|c| !is_in_name(c)).unwrap_or(self.rest.len()));
        if name.is_empty() {
            return Err(self.expected("a feature"));
        }
        check_feature(name)?;
        self.rest = rest;
        Ok(Term::Feature(name.into()))
    }

    fn group(&mut self, depth: usize) -> Result<Term, Error> {
        if depth > MAX_DEPTH {
            return Err(Error(format!("parentheses can be at most {MAX_DEPTH} deep")));
        }
        let group = self.expression(depth)?;
        match self.take(')') {
            true => Ok(Term::Group(Box::new(group))),
            false => Err(self.expected("a )")),
        }
    }

    /// Passes over any spaces, and then over `sign` if that is next.
    fn take(&mut self, sign: char) -> bool {
        self.rest = self.rest.trim_start();
        let is_next = self.rest.starts_with(sign);
        if is_next {
            self.rest = &self.rest[sign.len_utf8()..];
        }
        is_next
    }

    fn expected(&self, what: &str) -> Error {
        match self.rest {
            "" => Error(format!("expected {what} at the end")),
            rest => Error(format!("expected {what} at {:?}", excerpt(rest, 40))),
        }
    }
}

impl fmt::Display for Constraint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.first)?;
        self.rest.iter().try_for_each(|(operator, term)| match operator {
            Operator::And => write!(f, "&{term}"),
            Operator::Or => write!(f, "|{term}"),
        })
    }
}

impl fmt::Display for Term {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Term::Feature(name) => f.write_str(name),
            Term::Group(group) => write!(f, "({group})"),
        }
    }
}

impl Serialize for Constraint {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn names(text: &str) -> Vec<String> {
        text.split_whitespace().map(String::from).collect()
    }

    #[test]
    fn a_constraint_is_read_from_left_to_right() {
        for (text, written, enough, too_few) in [
            ("a", "a", "a b", "A ab"),
            (" a , b ", "a&b", "a b", "a"),
            ("a|mem:80", "a|mem:80", "mem:80", "c"),
            ("a&b|c", "a&b|c", "c", "a"),
            ("a|b&c", "a|b&c", "a c", "a"),
            ("a|( b&c )", "a|(b&c)", "a", "b"),
        ] {
            let constraint: Constraint = text.parse().unwrap();
            assert_eq!(constraint.to_string(), written);
            assert_eq!(written.parse().as_ref(), Ok(&constraint));
            assert!(constraint.is_met_by(&names(enough)) && !constraint.is_met_by(&names(too_few)), "{text}");
        }
    }

    #[test]
    fn mistakes_are_named() {
        for (text, expected) in [
            ("", "expected a feature at the end"),
            ("a&&b", "expected a feature at \"&b\""),
            ("a b", "expected & or | at \"b\""),
            ("a)", "expected & or | at \")\""),
            ("(a|b", "expected a ) at the end"),
            ("é", "expected a feature at \"é\""),
            ("a*2", "counts are not supported"),
            ("[a|b]", "brackets are not supported"),
            ("!a", "negations are not supported"),
            (&"a".repeat(65), "1 to 64 letters"),
            (&"(".repeat(9), "at most 8 deep"),
            (&"a&".repeat(513), "the limit is 1024"),
        ] {
            let error = text.parse::<Constraint>().unwrap_err().0;
            assert!(error.contains(expected), "{text}: {error}");
        }
    }

    #[test]
    fn a_nodes_features_are_sorted_and_bounded() {
        assert_eq!(settle(names("b a b")), Ok(names("a b")));
        assert!(settle(names("a,b")).unwrap_err().0.starts_with("\"a,b\" is not a feature"));
        let many = (0..=MAX_FEATURES).map(|number| number.to_string()).collect();
        assert!(settle(many).unwrap_err().0.contains("at most 64 features"));
    }
}
