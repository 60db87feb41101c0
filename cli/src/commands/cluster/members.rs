//! `cluster add`, `remove` and `transfer`.

use std::path::PathBuf;

use clap::Args;
use rackem_client::{Client, Error};
use rackem_setup::{Address, Joining};
use rackem_state::NodeName;

use crate::Reach;
use crate::commands::daemons::CONTROLLER_FOLDER;
use rackem_console::exit::{Exit, Outcome, UNKNOWN};
use rackem_console::show;

/// For a change that needs no request id, because it is safe to repeat as it is.
pub fn repeatable(error: Error) -> Exit {
    match error {
        Error::Unavailable(cause) | Error::OutcomeUnknown { cause, .. } => {
            Exit::new(UNKNOWN, format!("the outcome is unknown ({cause}); run the same command again"))
        }
        other => other.into(),
    }
}

#[derive(Args)]
pub struct Add {
    /// It listens on PORT (7400) and the next two. With --replace, the address defaults to the old one
    #[arg(value_name = "NAME[=HOST[:PORT]]", value_parser = applicant)]
    controller: (NodeName, Option<Address>),
    /// The new controller's folder
    #[arg(long, default_value = CONTROLLER_FOLDER)]
    dir: PathBuf,
    /// Take the place of the member with this name, whose store is lost or damaged. A store in DIR is moved aside
    #[arg(long)]
    replace: bool,
    /// From `rackem cluster join-token --role controller` [default: use the client file]
    #[arg(long, env = "RACKEM_JOIN_TOKEN", hide_env_values = true)]
    token: Option<String>,
    #[command(flatten)]
    reach: Reach,
}

fn applicant(text: &str) -> Result<(NodeName, Option<Address>), String> {
    let (name, address) = text.split_once('=').map_or((text, None), |(name, address)| (name, Some(address)));
    Ok((name.parse().map_err(|error: rackem_topology::Error| error.0)?, address.map(str::parse).transpose()?))
}

impl Add {
    pub async fn run(self) -> Outcome {
        let client = match &self.token {
            Some(token) => Client::from_join_token(token)?.with_patience(self.reach.retry_for.into()),
            None => self.reach.client()?,
        };
        let ((name, address), at) = (self.controller, self.dir.display());
        let joining = Joining::begin(&self.dir, &name, address.as_ref(), self.replace, client.ca())?;
        let answer = client.add_controller(joining.request.clone()).await.map_err(repeatable)?;
        if joining.request.only_verify {
            show::note(format_args!("{name} is a member and is running in {at}, so there is nothing to do."));
            return Ok(());
        }
        if let Some(aside) = joining.finish(answer)? {
            show::note(format_args!("The old store is now {}. It must never be put back.", aside.display()));
        }
        show::note(format_args!(
            "{name} has joined as a learner, and will vote once it has caught up. \
             Unless it is waiting already, start it: rackem controller --dir {}",
            show::quoted(&at.to_string())
        ));
        Ok(())
    }
}

#[derive(Args)]
pub struct Remove {
    name: String,
    #[command(flatten)]
    reach: Reach,
}

impl Remove {
    pub async fn run(self) -> Outcome {
        let (client, name) = (self.reach.client()?, self.name);
        let was_member = client.remove_controller(&name).await.map_err(repeatable)?;
        show::note(match was_member {
            true => format!("{name} has been removed. Its folder still holds the CA's key, so delete it."),
            false => format!("{name} is not a member, so there is nothing to do."),
        });
        Ok(())
    }
}

#[derive(Args)]
pub struct Transfer {
    /// The next leader [default: whichever other has the longest log]
    name: Option<String>,
    #[command(flatten)]
    reach: Reach,
}

impl Transfer {
    pub async fn run(self) -> Outcome {
        Ok(show::line(self.reach.client()?.transfer_leadership(self.name.as_deref()).await.map_err(repeatable)?)?)
    }
}
