//! The ServiceImport that gives a derived Service its `clusterset.local` name.

use serde_json::{Value, json};

use super::endpoints::{SharingView, get_shared_service, list_ports};
use crate::api::labels;
use crate::api::multi_cluster_service::SERVICE_IMPORT;
use crate::api::object::{ObjectExt, as_items};

/// One write of a ServiceImport to a member.
#[derive(Debug, PartialEq)]
pub(crate) enum ImportWrite {
    Apply(Value),
    /// Frees the name for the ServiceImport that a policy propagates.
    Delete {
        uid: String,
    },
}

/// The write that makes the member's ServiceImport `live` lead to its stored Service `derived`. A
/// propagated ServiceImport gets only the address, and one of another controller is not changed.
pub(crate) fn plan_import_write(
    view: &SharingView,
    derived: &Value,
    live: Option<&Value>,
) -> Option<ImportWrite> {
    let service = get_shared_service(derived);
    let sharing = (view.services.get(&service)).filter(|sharing| !sharing.is_suspended)?;
    let is_propagated = sharing.imported.as_ref()?.0.consumers.is_some();
    let cluster_ip = &derived["spec"]["clusterIP"];
    let mut spec = match cluster_ip.as_str() {
        Some("None") => json!({"type": "Headless"}),
        _ => json!({"type": "ClusterSetIP", "ips": [cluster_ip]}),
    };
    spec["ports"] = list_ports(&derived["spec"]).into();
    let mut import = json!({
        "apiVersion": SERVICE_IMPORT.api_version,
        "kind": SERVICE_IMPORT.kind,
        "metadata": {"name": service.name(), "namespace": service.namespace()},
    });
    if let Some(live) = live.filter(|live| live.get_label(labels::HUB).is_some()) {
        let addresses = spec.get("ips").filter(|ips| **ips != live["spec"]["ips"])?;
        import["metadata"]["uid"] = live["metadata"]["uid"].clone();
        import["spec"] = json!({"ips": addresses});
        return Some(ImportWrite::Apply(import));
    }
    let owners = json!([{
        "apiVersion": "v1",
        "kind": "Service",
        "name": derived.name(),
        "uid": derived["metadata"]["uid"],
    }]);
    if let Some(live) = live {
        let live_owners = &live["metadata"]["ownerReferences"];
        let is_derived =
            |owner: &Value| owner.kind() == "Service" && owner["name"] == derived.name();
        if !as_items(live_owners).iter().any(is_derived) {
            return None;
        }
        if is_propagated {
            let uid = live.get_metadata_field("uid").to_owned();
            return Some(ImportWrite::Delete { uid });
        }
        let is_current = |field: &str| live["spec"][field] == spec[field];
        if *live_owners == owners && ["type", "ips", "ports"].into_iter().all(is_current) {
            return None;
        }
    }
    import["metadata"]["ownerReferences"] = owners;
    import["spec"] = spec;
    (!is_propagated).then_some(ImportWrite::Apply(import))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::api::SERVICE;
    use crate::api::multi_cluster_service::ServiceScope;
    use crate::federation::endpoints::{ServiceSharing, build_derived_service};

    #[test]
    fn import_is_created_once_and_yields_to_a_propagated_one() {
        let service = SERVICE.build_key("shop", "db");
        let mut derived = build_derived_service(&service, &json!({"ports": [{"port": 1}]}));
        derived["spec"]["clusterIP"] = "10.0.0.9".into();
        let plan_write = |consumers: Option<Vec<String>>, live: Option<&Value>| {
            let scope = ServiceScope {
                providers: None,
                consumers,
            };
            let sharing = ServiceSharing {
                imported: Some((scope, Value::Null)),
                ..ServiceSharing::default()
            };
            let view = SharingView {
                services: [(service.clone(), sharing)].into(),
                has_unread_exports: false,
            };
            plan_import_write(&view, &derived, live)
        };
        let Some(ImportWrite::Apply(automatic)) = plan_write(None, None) else {
            unreachable!("a missing ServiceImport is created")
        };
        assert_eq!(automatic["spec"]["ips"], json!(["10.0.0.9"]));
        assert_eq!(plan_write(None, Some(&automatic)), None);

        let consumers = || Some(vec!["us".to_owned()]);
        let deletion = ImportWrite::Delete { uid: String::new() };
        assert_eq!(plan_write(consumers(), Some(&automatic)), Some(deletion));
        assert_eq!(plan_write(consumers(), None), None);
        let foreign = json!({"metadata": {"name": "db"}});
        assert_eq!(plan_write(consumers(), Some(&foreign)), None);
        assert_eq!(plan_write(None, Some(&foreign)), None);

        let mut propagated = json!({"metadata": {"labels": {labels::HUB: "hub"}}});
        let Some(ImportWrite::Apply(patch)) = plan_write(consumers(), Some(&propagated)) else {
            unreachable!("a propagated ServiceImport gets the address")
        };
        assert_eq!(patch["spec"], json!({"ips": ["10.0.0.9"]}));
        propagated["spec"] = patch["spec"].clone();
        assert_eq!(plan_write(consumers(), Some(&propagated)), None);
    }
}
