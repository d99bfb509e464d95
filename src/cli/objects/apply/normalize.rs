//! Rewrites a manifest so that server-side apply removes the fields that the manifest omits.
//!
//! A field that the API server derives from another has no field manager, so it persists after its
//! source field is removed.

use std::borrow::Cow;

use serde_json::Value;

use super::ownership::has_foreign_manager;
use crate::api::labels::APPLY_SET_PART_OF;
use crate::api::object::{ObjectExt, set_metadata_entry};
use crate::api::secret::merge_string_data;
use crate::propagation::interpreter::get_pod_spec_path;

/// Returns the object to apply for `manifest`, given the `live` object on the hub.
pub(crate) fn normalize_manifest<'a>(manifest: &'a Value, live: Option<&Value>) -> Cow<'a, Value> {
    let mut normalized = Cow::Borrowed(manifest);
    if !manifest["stringData"].is_null() {
        merge_string_data(normalized.to_mut());
    }
    let Some(live) = live else { return normalized };
    // An apply without `--prune` must not remove the object from its ApplySet.
    if let (None, Some(id)) = (
        manifest.get_label(APPLY_SET_PART_OF),
        live.get_label(APPLY_SET_PART_OF),
    ) {
        set_metadata_entry(normalized.to_mut(), "labels", APPLY_SET_PART_OF, id);
    }
    replace_service_account(&mut normalized, live);
    normalized
}

/// Sets both `serviceAccountName` and its deprecated alias. The API server defaults each from the
/// other, so the unmanaged one would restore an account that `manifest` removed or changed.
fn replace_service_account(manifest: &mut Cow<'_, Value>, live: &Value) {
    const SERVICE_ACCOUNT_FIELDS: [&str; 2] = ["serviceAccountName", "serviceAccount"];
    let Some(path) = get_pod_spec_path(manifest) else {
        return;
    };
    let Some(pod) = manifest.pointer(path).filter(|pod| pod.is_object()) else {
        return;
    };
    let Some(live_account) = live
        .pointer(path)
        .and_then(|pod| pod[SERVICE_ACCOUNT_FIELDS[0]].as_str())
    else {
        return;
    };
    let account = SERVICE_ACCOUNT_FIELDS
        .iter()
        .filter_map(|field| pod[field].as_str())
        .find(|name| !name.is_empty());
    let is_foreign = |field| has_foreign_manager(live, &format!("{path}/{field}"));
    if account == Some(live_account)
        || (account.is_none() && SERVICE_ACCOUNT_FIELDS.iter().any(is_foreign))
    {
        return;
    }
    let account = Value::from(account.unwrap_or_default());
    if let Some(pod) = manifest.to_mut().pointer_mut(path) {
        for field in SERVICE_ACCOUNT_FIELDS {
            pod[field] = account.clone();
        }
    }
}
