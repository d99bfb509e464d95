//! Bounds an aggregated template status, whose lists can have entries from every member.

use serde_json::Value;

/// Leaves room for the template itself within etcd's request limit of 1.5 MiB.
const MAX_STATUS_BYTES: usize = 256 * 1024;
const MAX_COLLECTION_LENGTH: usize = 1024;
/// A smaller map is likely to be a struct, whose fields may be required.
const MIN_TRUNCATED_MAP_LENGTH: usize = 64;

/// Truncates the longest lists and maps of `status` until it fits [`MAX_STATUS_BYTES`]. Returns
/// whether it was too large.
pub(super) fn limit_status_size(status: &mut Value) -> bool {
    let mut max_length = MAX_COLLECTION_LENGTH;
    while max_length > 0 && status.to_string().len() > MAX_STATUS_BYTES {
        truncate_collections(status, max_length);
        max_length /= 2;
    }
    max_length < MAX_COLLECTION_LENGTH
}

fn truncate_collections(value: &mut Value, max_length: usize) {
    match value {
        Value::Array(items) => {
            items.truncate(max_length);
            for item in items {
                truncate_collections(item, max_length);
            }
        }
        Value::Object(map) => {
            let entries = std::mem::take(map).into_iter();
            map.extend(entries.take(max_length.max(MIN_TRUNCATED_MAP_LENGTH)));
            for field in map.values_mut() {
                truncate_collections(field, max_length);
            }
        }
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn status_of_large_fleet_is_truncated_and_keeps_scalar_fields() {
        let addresses: Vec<_> = (0..5000)
            .map(|index| json!({"hostname": format!("{index:0>250}")}))
            .collect();
        let pods: Value = (0..5000)
            .map(|index| (format!("{index:0>100}"), "2027-01-01T00:00:00Z"))
            .collect();
        let mut status =
            json!({"loadBalancer": {"ingress": addresses}, "disruptedPods": pods, "replicas": 3});
        assert!(limit_status_size(&mut status));
        assert!(status.to_string().len() <= MAX_STATUS_BYTES);
        assert_eq!(status["loadBalancer"]["ingress"][0], addresses[0]);
        assert_eq!(status["replicas"], 3);

        let limited_status = status.clone();
        assert!(!limit_status_size(&mut status));
        assert_eq!(status, limited_status);
    }
}
