//! The links of the repository's Markdown.

use std::fs;
use std::path::{Path, PathBuf};

fn pages(folder: &Path) -> Vec<PathBuf> {
    let mut found = Vec::new();
    for entry in fs::read_dir(folder).unwrap().map(Result::unwrap) {
        let name = entry.file_name().to_string_lossy().into_owned();
        if name.ends_with(".md") {
            found.push(entry.path());
        } else if entry.file_type().unwrap().is_dir() && name != "target" && !name.starts_with('.') {
            found.extend(pages(&entry.path()));
        }
    }
    found
}

/// The text outside fenced blocks. A missing page has none.
fn prose(page: &Path) -> String {
    fs::read_to_string(page).unwrap_or_default().split("```").step_by(2).collect()
}

/// The anchor that GitHub gives a heading.
fn slug(heading: &str) -> String {
    let words = heading.trim_start_matches('#').trim().to_lowercase().replace(' ', "-");
    words.chars().filter(|&letter| letter.is_alphanumeric() || matches!(letter, '-' | '_')).collect()
}

fn has_anchor(page: &Path, anchor: &str) -> bool {
    prose(page).lines().any(|line| line.starts_with('#') && slug(line) == anchor)
}

fn relative_links(page: &Path) -> Vec<String> {
    let text = prose(page);
    let links = text.split("](").skip(1).filter_map(|rest| rest.split(')').next());
    links.filter(|link| !link.contains("://")).map(String::from).collect()
}

/// The file that the link leads to, if both the file and the anchor exist.
fn follow(page: &Path, link: &str) -> Option<PathBuf> {
    let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
    let target = if file.is_empty() { page.to_owned() } else { page.parent()?.join(file).canonicalize().ok()? };
    (anchor.is_empty() || has_anchor(&target, anchor)).then_some(target)
}

fn links_to(index: &Path, page: &Path) -> bool {
    relative_links(index).iter().any(|link| follow(index, link).as_deref() == Some(page))
}

fn problems(root: &Path) -> Vec<String> {
    let root = root.canonicalize().unwrap();
    let top_index = root.join("docs/README.md");
    let mut found = Vec::new();
    for page in pages(&root) {
        let name = page.strip_prefix(&root).unwrap().display();
        let broken = relative_links(&page).into_iter().filter(|link| follow(&page, link).is_none());
        found.extend(broken.map(|link| format!("{name}: {link} leads nowhere")));

        let needs_index = page.starts_with(root.join("docs")) && page != top_index;
        if needs_index && !links_to(&page.with_file_name("README.md"), &page) && !links_to(&top_index, &page) {
            found.push(format!("{name} is in no index"));
        }
    }
    found.sort();
    found
}

#[test]
fn every_link_resolves_and_every_page_is_in_an_index() {
    let found = problems(Path::new(concat!(env!("CARGO_MANIFEST_DIR"), "/..")));
    assert!(found.is_empty(), "{found:#?}");
}

#[test]
fn broken_links_and_lost_pages_are_found() {
    let root = tempfile::tempdir().unwrap();
    let docs = root.path().join("docs");
    fs::create_dir(&docs).unwrap();
    fs::write(docs.join("README.md"), "[a](a.md#a-jobs---mem), [b](a.md#comment), [c](gone.md)").unwrap();
    fs::write(docs.join("a.md"), "## A job's `--mem`\n```sh\n# comment\n```\n").unwrap();
    fs::write(docs.join("lost.md"), "").unwrap();
    let expected = [
        "docs/README.md: a.md#comment leads nowhere",
        "docs/README.md: gone.md leads nowhere",
        "docs/lost.md is in no index",
    ];
    assert_eq!(problems(root.path()), expected);
}
