//! enroot's `.credentials`, a netrc file, turned into the file that skopeo reads.

use std::path::{Path, PathBuf};

use anyhow::{Context, bail};
use base64::prelude::{BASE64_STANDARD, Engine};
use rackem_text::container::{DEFAULT_REGISTRY, Reference};

use super::variables::Variables;

/// `None` leaves skopeo to look in Docker's and Podman's files.
pub fn auth_file(variables: &Variables, reference: &Reference) -> anyhow::Result<Option<String>> {
    let folder = |name: &str, below: &str| variables.get(name).map(|folder| Path::new(folder).join(below));
    let folder = folder("ENROOT_CONFIG_PATH", "")
        .or_else(|| folder("XDG_CONFIG_HOME", "enroot"))
        .or_else(|| folder("HOME", ".config/enroot"));
    let Some(path) = folder.map(|folder| folder.join(".credentials")).filter(|path: &PathBuf| path.is_file()) else {
        return Ok(None);
    };
    let text = rackem_text::decode_lossy(&rackem_disk::read_limited(&path, 1 << 20)?);
    let login = find(&text, reference, variables).with_context(|| path.display().to_string())?;
    Ok(login.map(|login| {
        serde_json::json!({"auths": {reference.registry: {"auth": BASE64_STANDARD.encode(login)}}}).to_string()
    }))
}

/// Gives `LOGIN:PASSWORD`. Either may be `$NAME`, one of the job's variables.
fn find(text: &str, reference: &Reference, variables: &Variables) -> anyhow::Result<Option<String>> {
    let registry = reference.registry;
    let is_for_registry = |machine: &str| {
        [registry, registry.split(':').next().unwrap_or(registry)].iter().any(|own| own.eq_ignore_ascii_case(machine))
            || (registry == DEFAULT_REGISTRY && machine.ends_with(".docker.io"))
    };
    // NGC's login is the very word `$oauthtoken`.
    let expand = |word: &str| {
        let value = word.strip_prefix('$').and_then(|name| variables.get(name.trim_matches(['{', '}'])));
        value.map_or(word.to_owned(), |value| value.to_string_lossy().into_owned())
    };
    let lines = text.lines().filter(|line| !line.trim_start().starts_with('#'));
    let words: Vec<&str> = lines.flat_map(str::split_whitespace).collect();
    for entry in
        words.split(|word| *word == "machine").filter(|entry| entry.first().is_some_and(|m| is_for_registry(m)))
    {
        let field = |key: &str| entry.windows(2).find(|pair| pair[0] == key).map(|pair| pair[1]);
        let Some((login, password)) = field("login").zip(field("password")) else { continue };
        if reference.user.is_some_and(|user| user != expand(login)) {
            continue;
        }
        if password.starts_with("$(") {
            bail!(
                "the password for {registry} is a command, which is not run; put its result in a variable, and write $NAME"
            );
        }
        return Ok(Some(format!("{}:{}", expand(login), expand(password))));
    }
    Ok(None)
}

#[cfg(test)]
mod tests {
    use rackem_text::container::{Image, image};

    use super::*;

    #[test]
    fn the_entry_is_that_of_the_registry_and_the_user() {
        let text = "# machine a.example login no password no\n\
                    machine a.example login $oauthtoken password ${KEY}\n\
                    machine a.example\n  login two\n  password 2\n\
                    machine auth.docker.io login hub password 3\n\
                    machine b.example login x password $(fetch token)\n";
        let mut variables = Variables::new(Vec::new());
        variables.set("KEY", "1");
        let login = |name: &str| match image(name).unwrap() {
            Image::Registry(reference) => find(text, &reference, &variables).map_err(|error| error.to_string()),
            Image::File(_) => unreachable!(),
        };
        assert_eq!(login("a.example:5000#x"), Ok(Some("$oauthtoken:1".into())));
        assert_eq!(login("two@a.example#x"), Ok(Some("two:2".into())));
        assert_eq!(login("ubuntu"), Ok(Some("hub:3".into())));
        assert_eq!(login("c.example#x"), Ok(None));
        assert!(login("b.example#x").unwrap_err().contains("is a command"));
    }
}
