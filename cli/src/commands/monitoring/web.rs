//! `web`.

use clap::Args;
use rackem_client::{Client, Code, Config, Error};

use crate::Reach;
use rackem_console::exit::{Exit, Outcome, REFUSED};
use rackem_console::show;

#[derive(Args)]
pub struct Web {
    /// Print an address that signs nobody in, to pass on
    #[arg(long)]
    no_token: bool,
    #[command(flatten)]
    reach: Reach,
}

/// An address that signs a browser in as the client's user. It holds a pass, since it ends up in scrollback and in the
/// browser's history. A browser does not send the fragment, so the pass reaches no log on the way.
pub async fn signed_in(client: &Client, origin: &str) -> Result<String, Error> {
    Ok(format!("{origin}/#token={}", client.web_link().await?.secret))
}

impl Web {
    pub async fn run(self) -> Outcome {
        let client = self.reach.client()?;
        let status = show::fresh(client.cluster().await?);
        let origin = status.controllers.iter().find_map(|controller| controller.http_origin());
        let origin = origin.ok_or_else(|| Exit::new(REFUSED, "no controller has said where it serves the page"))?;
        if self.no_token {
            return Ok(show::line(format_args!("{origin}/"))?);
        }
        let advice = match signed_in(&client, &origin).await {
            Ok(address) => {
                show::line(address)?;
                "That address signs you in once, within 2 minutes."
            }
            Err(Error::Refused { code: Code::Unimplemented, .. }) => {
                show::line(format_args!("{origin}/"))?;
                "The leader gives no passes, as it is too old or lacks the CA's key, so the page will ask for your token."
            }
            Err(error) => return Err(error.into()),
        };
        let ca = Config::load(&Config::find()?)?.ca;
        show::note(format_args!("{advice} The browser will warn until it trusts {}.", ca.display()));
        Ok(())
    }
}
