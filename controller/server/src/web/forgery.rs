//! Tells an action of the page from one that another site has made a browser send.
//!
//! This is a second guard. The first is that an action needs a bearer token, which a browser never adds by itself.

use http::HeaderMap;

/// `controllers` are the members' addresses, as `host:port`. A program that is no browser sends neither header, and passes.
pub fn is_from_the_page(headers: &HeaderMap, controllers: &[String]) -> bool {
    let header = |name: &str| headers.get(name).map(|value| value.to_str().unwrap_or_default());
    match (header("sec-fetch-site"), header("origin")) {
        (Some("same-origin"), _) | (None, None) => true,
        (None | Some("same-site" | "cross-site"), Some(origin)) => {
            let Some(address) = origin.strip_prefix("https://") else { return false };
            // The page may have come from a controller that has since died, and only that one knew its HTTPS port.
            let is_member = controllers.iter().any(|member| host(member).eq_ignore_ascii_case(host(address)));
            is_member || Some(address) == header("host")
        }
        _ => false,
    }
}

fn host(address: &str) -> &str {
    address.rsplit_once(':').filter(|(_, port)| port.parse::<u16>().is_ok()).map_or(address, |(host, _)| host)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_controllers_own_page_may_act() {
        let controllers = ["Head1:7000".to_owned(), "[fd00::2]:7000".to_owned()];
        for (site, origin, passes) in [
            ("", "", true),
            ("same-origin", "https://behind-a-proxy", true),
            ("", "https://alias:8443", true),
            ("cross-site", "https://head1:7002", true),
            ("same-site", "https://head1", true),
            ("cross-site", "https://[fd00::2]", true),
            ("cross-site", "https://[fd00::3]:7002", false),
            ("cross-site", "http://head1:7002", false),
            ("same-site", "https://head1.example:7002", false),
            ("same-site", "https://alias:9000", false),
            ("cross-site", "null", false),
            ("cross-site", "", false),
            ("none", "https://head1:7002", false),
            ("", "https://other.example", false),
        ] {
            let mut headers = HeaderMap::new();
            for (name, value) in [("host", "alias:8443"), ("sec-fetch-site", site), ("origin", origin)] {
                if !value.is_empty() {
                    headers.insert(name, http::HeaderValue::from_static(value));
                }
            }
            assert_eq!(is_from_the_page(&headers, &controllers), passes, "{site} {origin}");
        }
    }
}
