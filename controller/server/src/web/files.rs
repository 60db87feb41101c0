//! The page's files, which are part of the binary.

use axum::extract::Path;
use axum::response::{IntoResponse, Response};
use http::StatusCode;
use http::header::CONTENT_TYPE;

macro_rules! files {
    ($($name:literal),* $(,)?) => { &[$(($name, include_str!(concat!("page/", $name)))),*] };
}

const FILES: &[(&str, &str)] = files![
    "actions.js",
    "budgets.js",
    "caller.js",
    "colours.js",
    "controllers.js",
    "dialog.js",
    "dom.js",
    "events.js",
    "floor.js",
    "freshness.js",
    "gang.js",
    "goodput.js",
    "history.js",
    "icon.svg",
    "job.js",
    "jobs.js",
    "link.js",
    "main.js",
    "matches.js",
    "node.js",
    "oidc.js",
    "output.js",
    "queue.js",
    "racks.css",
    "racks.js",
    "reservations.js",
    "session.js",
    "sizes.js",
    "style.css",
    "trays.js",
    "usage.js",
    "words.js",
];

pub async fn index() -> Response {
    ([(CONTENT_TYPE, "text/html; charset=utf-8")], include_str!("page/index.html")).into_response()
}

pub async fn named(Path(name): Path<String>) -> Response {
    let Some((_, text)) = FILES.iter().find(|(known, _)| *known == name) else {
        return (StatusCode::NOT_FOUND, "the page has no such file\n").into_response();
    };
    let kind = match name.rsplit('.').next() {
        Some("js") => "text/javascript; charset=utf-8",
        Some("css") => "text/css; charset=utf-8",
        _ => "image/svg+xml",
    };
    ([(CONTENT_TYPE, kind)], *text).into_response()
}
