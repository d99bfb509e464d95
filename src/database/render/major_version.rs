//! The major version of a database server, which determines the format of its data directory.

use super::component::{ResolvedComponent, ResolvedDatabase};
use crate::api::object::ObjectExt;

/// Annotation on a ClusterVersion: its major version.
const MAJOR_VERSION: &str = "pennant.dev/major-version";

/// Returns the annotation of the ClusterVersion, or else the version in a PostgreSQL image's tag.
pub(crate) fn resolve_major_version(
    database: &ResolvedDatabase,
    component: &ResolvedComponent,
) -> Option<String> {
    let version = database.version.as_ref();
    if let Some(declared) = version.and_then(|version| version.object.get_annotation(MAJOR_VERSION))
    {
        return Some(declared.to_owned());
    }
    let engine = &component.definition.character_type;
    let image = component.pod.containers.first()?.image.as_deref()?;
    parse_postgresql_tag(image)
        .filter(|_| engine.eq_ignore_ascii_case("postgresql"))
        .map(str::to_owned)
}

/// Returns the two digits that start the tag of `image`, such as `15` of `postgres:15-bookworm`.
fn parse_postgresql_tag(image: &str) -> Option<&str> {
    let name = image.split('@').next()?.rsplit('/').next()?;
    let (_, tag) = name.split_once(':')?;
    let major = tag.split(['.', '-']).next()?;
    (major.len() == 2 && major.bytes().all(|byte| byte.is_ascii_digit())).then_some(major)
}

#[cfg(test)]
mod tests {
    #[test]
    fn parse_postgresql_tag_accepts_only_a_major_version() {
        for (image, expected) in [
            ("postgres:15-bookworm", Some("15")),
            ("registry.example:5000/spilo:14.8.0@sha256:12", Some("14")),
            ("registry.example:50/postgres", None),
            ("postgres@sha256:17", None),
            ("postgres:2027.01", None),
            ("postgres:17abc0f", None),
            ("postgres:latest", None),
        ] {
            assert_eq!(super::parse_postgresql_tag(image), expected, "{image}");
        }
    }
}
