//! Pyxis's options, for the commands that start tasks.

use clap::Args;
use rackem_client::api::Container;
use rackem_text::{Error, container};

#[derive(Args)]
#[command(next_help_heading = "Container")]
pub struct ContainerOptions {
    /// Run in this image: the path of a squashfs file on the nodes, or [USER@][REGISTRY#]IMAGE[:TAG]
    #[arg(long, value_name = "IMAGE", value_parser = image)]
    container_image: Option<String>,
    /// The node's files and folders to show inside, with commas between them; FLAGS is ro or rw
    #[arg(long, value_name = "SRC[:DST[:FLAGS]]", value_delimiter = ',', value_parser = mount)]
    container_mounts: Vec<String>,
    /// The folder inside in which tasks start [default: the image's, else /]
    #[arg(long, value_name = "DIR")]
    container_workdir: Option<String>,
    /// Steps of the attempt that give the same name share the container, and need no image
    #[arg(long, value_name = "NAME", value_parser = name)]
    container_name: Option<String>,
    /// Variables of the job that the image's do not replace, with commas between them
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    container_env: Vec<String>,
    /// Show your home folder inside
    #[arg(long)]
    container_mount_home: bool,
    /// Appear as root inside, with no more rights on the node
    #[arg(long)]
    container_remap_root: bool,
    /// Make the image's files read-only
    #[arg(long)]
    container_readonly: bool,
}

fn image(text: &str) -> Result<String, Error> {
    container::image(text).map(|_| text.to_owned())
}

/// Scripts that build the list leave stray commas.
fn mount(text: &str) -> Result<String, Error> {
    if text.is_empty() { Ok(String::new()) } else { container::mount(text).map(|_| text.to_owned()) }
}

fn name(text: &str) -> Result<String, Error> {
    container::name(text).map(|_| text.to_owned())
}

impl ContainerOptions {
    /// `None` if no option was given.
    pub fn into_spec(self) -> Option<Container> {
        let given = |list: Vec<String>| list.into_iter().filter(|entry| !entry.is_empty()).collect();
        let container = Container {
            image: self.container_image.unwrap_or_default(),
            mounts: given(self.container_mounts),
            workdir: self.container_workdir.unwrap_or_default(),
            name: self.container_name.unwrap_or_default(),
            mount_home: self.container_mount_home,
            remap_root: self.container_remap_root,
            read_only: self.container_readonly,
            keep_variables: given(self.container_env),
        };
        Some(container).filter(|container| *container != Container::default())
    }
}
