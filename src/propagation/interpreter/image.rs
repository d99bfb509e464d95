//! Parses image references: `[registry/]repository[:tag][@digest]`. References are not normalized,
//! so `nginx` has no registry.

/// The components of an image reference. An absent component is empty.
pub(crate) struct ImageReference<'a> {
    pub(crate) registry: &'a str,
    pub(crate) repository: &'a str,
    pub(crate) tag: &'a str,
    pub(crate) digest: &'a str,
}

/// The tag of `image`: empty if it has none, and `None` if `image` is malformed.
pub(crate) fn parse_image_tag(image: &str) -> Option<&str> {
    parse_reference(image).map(|reference| reference.tag)
}

/// Splits `image` into its components. `None` if it is malformed.
pub(crate) fn parse_reference(image: &str) -> Option<ImageReference<'_>> {
    let (tagged_name, digest) = match image.split_once('@') {
        Some((tagged_name, digest)) => is_valid_digest(digest).then_some((tagged_name, digest))?,
        None => (image, ""),
    };
    let (name, tag) = match tagged_name
        .rsplit_once(':')
        .filter(|(_, tag)| !tag.contains(['/', ']']))
    {
        Some((name, tag)) => is_valid_tag(tag).then_some((name, tag))?,
        None => (tagged_name, ""),
    };
    let (registry, repository) = match name.split_once('/') {
        Some((host, path)) if host.contains(['.', ':']) || host == "localhost" => (host, path),
        _ => ("", name),
    };
    // The grammar allows the first segment to be a host, even if it is not treated as the registry.
    let path = name
        .split_once('/')
        .filter(|(first, _)| is_valid_host(first))
        .map_or(name, |(_, path)| path);
    (name.len() <= 255 && path.split('/').all(is_valid_path_segment)).then_some(ImageReference {
        registry,
        repository,
        tag,
        digest,
    })
}

/// Whether `text` is a valid image tag.
pub(crate) fn is_valid_tag(text: &str) -> bool {
    (1..=128).contains(&text.len())
        && !text.starts_with(['.', '-'])
        && text
            .bytes()
            .all(|byte| byte.is_ascii_alphanumeric() || b"_.-".contains(&byte))
}

/// Whether `text` is a valid digest, such as `sha256:...`.
pub(crate) fn is_valid_digest(text: &str) -> bool {
    text.split_once(':').is_some_and(|(algorithm, hash)| {
        algorithm.starts_with(|first: char| first.is_ascii_alphabetic())
            && algorithm
                .bytes()
                .all(|byte| byte.is_ascii_alphanumeric() || b"-_+.".contains(&byte))
            && hash.len() >= 32
            && hash.bytes().all(|byte| byte.is_ascii_hexdigit())
    })
}

fn is_valid_host(text: &str) -> bool {
    let is_port = |port: &str| !port.is_empty() && port.bytes().all(|byte| byte.is_ascii_digit());
    let host = text
        .rsplit_once(':')
        .filter(|(_, port)| is_port(port))
        .map_or(text, |(host, _)| host);
    if let Some(address) = host
        .strip_prefix('[')
        .and_then(|host| host.strip_suffix(']'))
    {
        return address.parse::<std::net::Ipv6Addr>().is_ok();
    }
    host.split('.').all(|label| {
        label.trim_matches('-') == label
            && !label.is_empty()
            && label
                .bytes()
                .all(|byte| byte.is_ascii_alphanumeric() || byte == b'-')
    })
}

fn is_valid_path_segment(text: &str) -> bool {
    let is_alphanumeric =
        |character: char| character.is_ascii_lowercase() || character.is_ascii_digit();
    let is_separator = |separator: &str| {
        matches!(separator, "." | "_" | "__") || separator.bytes().all(|byte| byte == b'-')
    };
    text.starts_with(is_alphanumeric)
        && text.ends_with(is_alphanumeric)
        && text.split(is_alphanumeric).all(is_separator)
}
