//! Publishes a ClusterProfile of SIG Multicluster's inventory API for each member.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::Context;
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};
use tokio::sync::{mpsc, watch};

use crate::api;
use crate::api::condition::{READY, find_status_condition};
use crate::api::gateway::{CONFIG_MAP_NAME, GatewayEndpoint, SERVER_NAME};
use crate::api::labels::SYSTEM_NAMESPACE;
use crate::api::object::{ObjectExt, as_items};
use crate::propagation::interpreter::inert::build_hub_only_metadata;
use crate::runtime::client::{
    ApiRequest, Client, ListQuery, ServedResource, WatcherEvent, build_object_path,
    ignore_not_found,
};

/// In order of preference. Both have the fields that are written.
const API_VERSIONS: [&str; 2] = [
    "multicluster.x-k8s.io/v1alpha2",
    "multicluster.x-k8s.io/v1alpha1",
];
const MANAGER_LABEL: &str = "x-k8s.io/cluster-manager";
const MANAGER_NAME: &str = "pennant";
/// Batches the changes of many Clusters.
const MIN_SYNC_INTERVAL: Duration = Duration::from_secs(1);
const RETRY_INTERVAL: Duration = Duration::from_secs(10);
/// Profiles and the gateway's address are not watched, so an edit of either waits this long.
const RESYNC_INTERVAL: Duration = Duration::from_mins(1);

/// Keeps the profiles in `namespace` equal to the Clusters, once `is_leader` is true.
pub(super) async fn publish_profiles(
    hub: Client,
    namespace: String,
    mut is_leader: watch::Receiver<bool>,
) {
    if is_leader.wait_for(|is_leader| *is_leader).await.is_err() {
        return;
    }
    // `None` while the list of Clusters is incomplete, so that no profile is deleted on a guess.
    let (profile_sender, mut profiles) = watch::channel(None::<BTreeMap<String, Value>>);
    let (event_sender, mut events) = mpsc::channel(64);
    let query = ListQuery::new(api::CLUSTER);
    let decode_profile = |json: &str| Ok(build_profile(&query.decode_object(json)?));
    let watch_clusters = hub.list_and_watch(&query, decode_profile, event_sender, |event| event);
    let update_cache = async {
        while let Some(event) = events.recv().await {
            profile_sender.send_if_modified(|cache| apply_event(cache, event));
        }
    };
    let sync_loop = async {
        loop {
            let desired = profiles.borrow_and_update().clone();
            if let Some(desired) = desired
                && let Err(error) = sync_profiles(&hub, &namespace, desired).await
            {
                tracing::warn!(
                    error = format!("{error:#}"),
                    "cannot publish the ClusterProfiles"
                );
                tokio::time::sleep(RETRY_INTERVAL).await;
                continue;
            }
            tokio::time::sleep(MIN_SYNC_INTERVAL).await;
            _ = tokio::time::timeout(RESYNC_INTERVAL, profiles.changed()).await;
        }
    };
    tokio::select! { () = watch_clusters => {}, () = update_cache => {}, () = sync_loop => {} }
}

/// Returns whether `cache` changed.
fn apply_event(cache: &mut Option<BTreeMap<String, Value>>, event: WatcherEvent<Value>) -> bool {
    match (event, cache.as_mut()) {
        (WatcherEvent::Listed(profiles), _) => {
            *cache = Some(
                profiles
                    .into_iter()
                    .map(|profile| (profile.name().to_owned(), profile))
                    .collect(),
            );
            true
        }
        (WatcherEvent::Applied(profile), Some(profiles)) => {
            profiles.insert(profile.name().to_owned(), profile.clone()) != Some(profile)
        }
        (WatcherEvent::Deleted(profile), Some(profiles)) => {
            profiles.remove(profile.name()).is_some()
        }
        _ => cache.take().is_some(),
    }
}

/// Builds the profile of `cluster`, without its `apiVersion` and access providers.
fn build_profile(cluster: &Value) -> Value {
    let (spec, status) = (&cluster["spec"], &cluster["status"]);
    let mut metadata = build_hub_only_metadata(cluster.name());
    for (key, value) in cluster.labels() {
        if metadata["labels"][key].is_null() {
            metadata["labels"][key] = value.clone();
        }
    }
    metadata["labels"][MANAGER_LABEL] = MANAGER_NAME.into();
    let zones: Vec<_> = as_items(&spec["zones"])
        .iter()
        .chain([&spec["zone"]])
        .filter_map(Value::as_str)
        .collect();
    let zones = zones.join(",");
    let properties = [
        ("cluster.clusterset.k8s.io", spec["id"].as_str()),
        ("provider.pennant.dev", spec["provider"].as_str()),
        ("region.pennant.dev", spec["region"].as_str()),
        ("zones.pennant.dev", Some(&*zones)),
    ];
    let properties = properties.into_iter().filter_map(|(name, value)| {
        Some(json!({"name": name, "value": value.filter(|value| !value.is_empty())?}))
    });
    // The Ready condition's message can quote the endpoint.
    let conditions = find_status_condition(status, READY).map(|ready| {
        json!({
            "type": "ControlPlaneHealthy",
            "status": ready["status"],
            "reason": ready["reason"],
            "lastTransitionTime": ready["lastTransitionTime"],
            "message": "",
        })
    });
    json!({
        "kind": "ClusterProfile",
        "metadata": metadata,
        "spec": {"displayName": cluster.name(), "clusterManager": {"name": MANAGER_NAME}},
        "status": {
            "conditions": Vec::from_iter(conditions),
            "version": {"kubernetes": status["kubernetesVersion"].as_str().unwrap_or_default()},
            "properties": Vec::from_iter(properties),
            "accessProviders": [],
        },
    })
}

async fn discover_profile_resource(hub: &Client) -> anyhow::Result<ServedResource> {
    for api_version in API_VERSIONS {
        if let Some(resource) = hub.discover_resource(api_version, "ClusterProfile").await? {
            return Ok(resource);
        }
    }
    anyhow::bail!("the hub does not serve clusterprofiles.multicluster.x-k8s.io: install that CRD")
}

async fn sync_profiles(
    hub: &Client,
    namespace: &str,
    desired: BTreeMap<String, Value>,
) -> anyhow::Result<()> {
    let resource = discover_profile_resource(hub).await?;
    let gateway = hub
        .get_object(build_object_path(
            api::CONFIG_MAP,
            SYSTEM_NAMESPACE,
            CONFIG_MAP_NAME,
        ))
        .await?;
    let gateway = gateway.as_ref().and_then(GatewayEndpoint::from_config_map);
    let query = ListQuery {
        namespace: namespace.to_owned(),
        ..ListQuery::new(resource.clone())
    };
    let stored = hub.list_objects(&query).await?;
    let mut stored: BTreeMap<_, _> = stored
        .iter()
        .map(|profile| (profile.name(), profile))
        .collect();
    let is_own_profile =
        |profile: &Value| profile["spec"]["clusterManager"]["name"] == MANAGER_NAME;
    let mut first_error = None;
    for (name, mut profile) in desired {
        profile["apiVersion"] = resource.api_version.as_str().into();
        if let Some(GatewayEndpoint { url, ca_pem }) = &gateway {
            profile["status"]["accessProviders"] = json!([{"name": "pennant-gateway", "cluster": {
                "server": format!("{url}/clusters/{name}"),
                "tls-server-name": SERVER_NAME,
                "certificate-authority-data": BASE64_STANDARD.encode(ca_pem),
            }}]);
        }
        let result = match stored.remove(name.as_str()) {
            Some(live) if !is_own_profile(live) => {
                Err(anyhow::anyhow!("another cluster manager owns it"))
            }
            live => {
                write_profile(
                    hub,
                    resource.build_object_path(namespace, &name),
                    profile,
                    live,
                )
                .await
            }
        };
        first_error = first_error.or(result
            .with_context(|| format!("ClusterProfile {namespace}/{name}"))
            .err());
    }
    for (name, profile) in stored
        .into_iter()
        .filter(|(_, profile)| is_own_profile(profile))
    {
        let path = resource.build_object_path(namespace, name);
        ignore_not_found(
            hub.send_request(ApiRequest::delete(
                path,
                Some(profile.get_metadata_field("uid")),
            ))
            .await,
        )?;
    }
    first_error.map_or(Ok(()), Err)
}

/// Writes the parts of `profile` that differ from `live`.
async fn write_profile(
    hub: &Client,
    path: String,
    mut profile: Value,
    live: Option<&Value>,
) -> anyhow::Result<()> {
    let status = profile
        .as_object_mut()
        .and_then(|fields| fields.remove("status"))
        .unwrap_or_default();
    if live.is_none_or(|live| live["spec"] != profile["spec"] || live.labels() != profile.labels())
    {
        hub.send_request(ApiRequest::apply(&path, profile.to_string()).with_force())
            .await?;
    }
    let is_field_current = |(field, value): (&String, &Value)| {
        let stored = live.map_or(&Value::Null, |live| &live["status"][field]);
        stored == value || (stored.is_null() && *value == json!([]))
    };
    if !status
        .as_object()
        .into_iter()
        .flatten()
        .all(is_field_current)
    {
        hub.send_request(ApiRequest::merge_patch(
            path + "/status",
            &json!({"status": status}),
        ))
        .await?;
    }
    Ok(())
}
