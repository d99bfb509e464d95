//! Rejects rollbacks that could lose data: storage decreases and database major version downgrades.

use serde_json::Value;

use crate::api::object::{ObjectExt, ObjectKey, as_items};
use crate::api::quantity::Quantity;
use crate::database::render::ReplicaGroupSpec;
use crate::propagation::interpreter::parse_image_tag;

/// Whether [`find_rollback_blocker`] can reject a manifest of `template`. This spares a large
/// rollback the parsing of the most common kinds.
pub(crate) fn can_block_rollback(template: &ObjectKey) -> bool {
    !matches!(
        (template.group_kind().group.as_str(), template.kind()),
        ("", "ConfigMap" | "Secret" | "Service") | ("apps", "Deployment" | "DaemonSet")
    )
}

/// Returns why an object must not be rolled back from the manifest `current` to `earlier`.
pub(crate) fn find_rollback_blocker(current: &Value, earlier: &Value) -> Option<String> {
    let key = current.to_key();
    let (current_group, earlier_group) =
        match [current, earlier].map(ReplicaGroupSpec::from_stateful_set) {
            [Ok(current_group), Ok(earlier_group)] => (current_group, earlier_group),
            [Err(error), _] | [_, Err(error)] => return Some(error.to_string()),
        };
    let earlier_sizes = list_volume_sizes(earlier, earlier_group.as_ref());
    for (name, size) in list_volume_sizes(current, current_group.as_ref()) {
        if let Some((_, earlier_size)) = earlier_sizes
            .iter()
            .find(|(earlier_name, earlier_size)| *earlier_name == name && *earlier_size < size)
        {
            return Some(format!(
                "the rollback would shrink volume {name} of {key} from {size} to {earlier_size}"
            ));
        }
    }
    let engine = current_group?.engine;
    let current_image = get_engine_image(current);
    let earlier_image = get_engine_image(earlier);
    match (
        parse_major_version(&engine, current_image),
        parse_major_version(&engine, earlier_image),
    ) {
        _ if current_image == earlier_image => None,
        (Some(current_version), Some(earlier_version)) if current_version <= earlier_version => {
            None
        }
        (Some(_), Some(_)) => Some(format!(
            "the rollback would downgrade {key} across a major version, from {current_image} to \
             {earlier_image}"
        )),
        _ => Some(format!(
            "the rollback might downgrade {key} across a major version: the tag of \
             {current_image} or {earlier_image} is not a version"
        )),
    }
}

/// The name and size of each volume of `object`. `group` is its spec, if it is a replica group.
fn list_volume_sizes(object: &Value, group: Option<&ReplicaGroupSpec>) -> Vec<(String, Quantity)> {
    let parse_size =
        |name: &str, size: &Value| Some((name.to_owned(), Quantity::from_json(size).ok()?));
    let parse_pvc_size =
        |pvc: &Value| parse_size(pvc.name(), &pvc["spec"]["resources"]["requests"]["storage"]);
    if let Some(group) = group {
        group
            .volumes
            .iter()
            .filter_map(|volume| parse_size(&volume.name, &volume.size.as_str().into()))
            .collect()
    } else if object.is_group_kind("", "PersistentVolumeClaim") {
        parse_pvc_size(object).into_iter().collect()
    } else if object.is_group_kind("", "PersistentVolume") {
        parse_size(object.name(), &object["spec"]["capacity"]["storage"])
            .into_iter()
            .collect()
    } else if object.is_group_kind("apps", "StatefulSet") {
        // `volumeClaimTemplates` is immutable, so the earlier manifest matches the actual volumes.
        Vec::new()
    } else {
        as_items(&object["spec"]["volumeClaimTemplates"])
            .iter()
            .filter_map(parse_pvc_size)
            .collect()
    }
}

fn get_engine_image(stateful_set: &Value) -> &str {
    stateful_set["spec"]["template"]["spec"]["containers"][0]["image"]
        .as_str()
        .unwrap_or_default()
}

/// Data formats also change with the minor number (MySQL 8.0 and 8.4, Redis 7.0 and 7.2), except in
/// PostgreSQL 10 and later. A tag with no minor number denotes the newest minor release.
fn parse_major_version(engine: &str, image: &str) -> Option<(u32, u32)> {
    let tag = parse_image_tag(image)?.trim_start_matches('v');
    let mut numbers = tag
        .split(|c: char| c != '.' && !c.is_ascii_digit())
        .next()?
        .split('.')
        .map(str::parse);
    let major: u32 = numbers.next()?.ok()?;
    let minor = numbers.next().and_then(Result::ok).unwrap_or(u32::MAX);
    Some((
        major,
        if engine.starts_with("postgres") && major >= 10 {
            0
        } else {
            minor
        },
    ))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::database::render::labels;

    fn build_database_stateful_set(engine: &str, image: &str, size: &str) -> Value {
        let group =
            json!({"engine": engine, "volumes": [{"name": "data", "size": size, "data": true}]});
        json!({
            "apiVersion": "apps/v1",
            "kind": "StatefulSet",
            "metadata": {"name": "db", "annotations": {labels::GROUP: group.to_string()}},
            "spec": {"template": {"spec": {"containers": [{"image": image}]}}},
        })
    }

    #[test]
    fn rollback_blocks_database_major_version_downgrade() {
        for (engine, current, earlier, is_allowed) in [
            (
                "postgresql",
                "postgres:15.6",
                "postgres:15.4-bookworm",
                true,
            ),
            (
                "postgresql",
                "mirror.example:5000/postgres:15",
                "postgres:15.4",
                true,
            ),
            ("postgresql", "postgres:16.1", "postgres:15.4", false),
            ("postgresql", "postgres:9.6.2", "postgres:9.5.9", false),
            ("postgresql", "postgres:14", "postgres:15", true),
            ("postgresql", "postgres:latest", "postgres:15", false),
            ("postgresql", "postgres:latest", "postgres:latest", true),
            ("mysql", "mysql:8.4.0", "mysql:8.0.36", false),
            ("redis", "redis:7", "redis:7.0.15", false),
            ("etcd", "etcd:v3.4.20", "etcd:v3.4.16", true),
        ] {
            let blocker = find_rollback_blocker(
                &build_database_stateful_set(engine, current, "1Gi"),
                &build_database_stateful_set(engine, earlier, "1Gi"),
            );
            assert_eq!(
                blocker.is_none(),
                is_allowed,
                "{current} to {earlier}: {blocker:?}"
            );
        }
    }

    #[test]
    fn rollback_blocks_storage_size_decrease() {
        let build_pvc = |size| {
            let spec = json!({"resources": {"requests": {"storage": size}}});
            json!({
                "apiVersion": "v1",
                "kind": "PersistentVolumeClaim",
                "metadata": {"name": "files"},
                "spec": spec,
            })
        };
        assert_eq!(
            find_rollback_blocker(&build_pvc("1024Mi"), &build_pvc("1Gi")),
            None
        );
        assert_eq!(
            find_rollback_blocker(&build_pvc("1Gi"), &build_pvc("2Gi")),
            None
        );
        assert!(
            find_rollback_blocker(&build_pvc("2Gi"), &build_pvc("1Gi"))
                .unwrap()
                .contains("from 2Gi to 1Gi")
        );
        let blocker = find_rollback_blocker(
            &build_database_stateful_set("redis", "redis:7", "20Gi"),
            &build_database_stateful_set("redis", "redis:7", "10Gi"),
        );
        assert_eq!(
            blocker.unwrap(),
            "the rollback would shrink volume data of StatefulSet db from 20Gi to 10Gi"
        );
    }
}
