//! `budgets` and `budgets set`.

use clap::{Args, Subcommand};
use rackem_state::Share;
use rackem_text::{Span, excerpt};

use crate::Changing;
use crate::Reading;
use rackem_console::exit::{Exit, Outcome};
use rackem_console::show;

#[derive(Args)]
#[command(args_conflicts_with_subcommands = true, disable_help_subcommand = true)]
pub struct Budgets {
    #[command(subcommand)]
    change: Option<Change>,
    /// Only this budget and those below it
    account: Option<String>,
    #[command(flatten)]
    reading: Reading,
}

#[derive(Subcommand)]
enum Change {
    /// Change all of these shares, or none. For operators, and for the managers of a budget above
    Set {
        /// Pairs such as `nlp/eval 2` or `nlp/eval=2`. A share is a weight among siblings, or `parent`
        #[arg(required = true, value_name = "ACCOUNT SHARE", allow_negative_numbers = true)]
        words: Vec<String>,
        /// The share, for a lone ACCOUNT
        #[arg(long, value_name = "N", allow_negative_numbers = true)]
        share: Option<String>,
        #[command(flatten)]
        changing: Changing,
    },
}

/// Each account with its share.
fn pairs<'a>(words: &'a [String], share: Option<&'a str>) -> Result<Vec<(&'a str, Share)>, String> {
    if share.is_some() && (words.len() > 1 || words.iter().any(|word| word.contains('='))) {
        return Err("--share goes with one ACCOUNT and nothing else".into());
    }
    let (mut rest, mut pairs) = (words.iter().map(String::as_str).chain(share), Vec::new());
    while let Some(word) = rest.next() {
        let pair = word.split_once('=').or_else(|| Some((word, rest.next()?)));
        let (account, share) = pair.ok_or_else(|| format!("{} has no share after it", excerpt(word, 80)))?;
        pairs.push((account, share.parse().map_err(|cause| format!("{}: {cause}", excerpt(account, 80)))?));
    }
    Ok(pairs)
}

impl Budgets {
    pub async fn run(self) -> Outcome {
        if let Some(Change::Set { words, share, changing }) = self.change {
            let pairs = pairs(&words, share.as_deref()).map_err(Exit::bad_input)?;
            return Ok(changing.client()?.set_shares(pairs).await?);
        }
        let found = show::fresh(self.reading.reach.client()?.budgets(self.account.as_deref()).await?);
        if found.budgets.is_empty() {
            show::note("The cluster has no budgets, so jobs go by priority and nothing is preempted.");
        }
        if self.reading.json {
            return Ok(show::json(&found.budgets.iter().map(crate::commands::sharing::standings::to_json).collect())?);
        }
        if !found.budgets.is_empty() {
            crate::commands::sharing::standings::tree(&found.budgets)?;
            let window = found.window.and_then(|window| std::time::Duration::try_from(window).ok());
            let window = Span::from(window.unwrap_or_default());
            show::note(format_args!("GPU-hours over the last {window}. The team of rank 1 goes first."));
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(line: &str, share: Option<&str>) -> Result<String, String> {
        let words: Vec<_> = line.split(' ').map(String::from).collect();
        Ok(pairs(&words, share)?.iter().map(|(account, share)| format!("{account}:{share} ")).collect())
    }

    #[test]
    fn shares_can_be_written_three_ways() {
        assert_eq!(read("a 2 b/c=0.50 d Parent", None).unwrap(), "a:2 b/c:0.5 d:parent ");
        assert_eq!(read("a", Some("2")).unwrap(), "a:2 ");
        assert_eq!(read("a 2 b", None).unwrap_err(), "b has no share after it");
        assert!(read("a -1", None).unwrap_err().starts_with("a: \"-1\" is not a share"));
        assert!(read("a=1", Some("2")).is_err() && read("a 1 b", Some("2")).is_err());
    }
}
