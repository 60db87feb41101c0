//! `web`.

use clap::Args;
use rackem_client::Config;

use crate::Reach;
use crate::exit::{Exit, Outcome, REFUSED};
use crate::show;

#[derive(Args)]
pub struct Web {
    /// Leave your token out, for an address to pass on
    #[arg(long)]
    no_token: bool,
    #[command(flatten)]
    reach: Reach,
}

/// A browser does not send the fragment, so the token reaches no log on the way.
pub fn signed_in(origin: &str, token: &str) -> String {
    format!("{origin}/#token={}", token.trim())
}

impl Web {
    pub async fn run(self) -> Outcome {
        let status = show::fresh(self.reach.client()?.cluster().await?);
        let origin = status.controllers.iter().find_map(|controller| controller.http_origin());
        let origin = origin.ok_or_else(|| Exit::new(REFUSED, "no controller has said where it serves the page"))?;
        if self.no_token {
            return Ok(show::line(format_args!("{origin}/"))?);
        }
        let config = Config::load(&Config::find()?)?;
        show::line(signed_in(&origin, &config.token))?;
        let ca = config.ca.display();
        show::note(format_args!("That address holds your token. The browser will warn until it trusts {ca}."));
        Ok(())
    }
}
