//! Decides whether a bootstrap token registers a cluster, and builds the Cluster. No I/O.

use http::StatusCode;
use jiff::Timestamp;
use serde_json::{Value, json};

use crate::api;
use crate::api::cluster::Cluster;
use crate::api::gateway::{
    BootstrapToken, REGISTRATION_ANNOTATION, RegistrationRequest, StoredToken,
};
use crate::api::object::ObjectExt;

/// A failure response to an agent.
#[derive(Debug, PartialEq)]
pub(super) struct Rejection {
    pub(super) code: StatusCode,
    pub(super) message: String,
}

impl Rejection {
    pub(super) fn new(code: StatusCode, message: impl Into<String>) -> Self {
        Self {
            code,
            message: message.into(),
        }
    }

    /// The same for every cause, so that a caller learns nothing about other tokens.
    pub(super) fn for_invalid_token() -> Self {
        Self::new(
            StatusCode::UNAUTHORIZED,
            "the token is unknown, expired or already used: run `pennant token create` on the hub",
        )
    }
}

/// Returns the token in `secret`, if it is `token` and has not expired.
pub(super) fn authenticate_token(
    token: &BootstrapToken,
    secret: &Value,
    now: Timestamp,
) -> Result<StoredToken, Rejection> {
    // Hashes are compared, so the time that this takes reveals nothing about the token.
    StoredToken::from_secret(secret)
        .filter(|stored| stored.hash == token.compute_hash() && now < stored.expires_at)
        .ok_or_else(Rejection::for_invalid_token)
}

/// Returns the Cluster that the registration replaces, if any.
///
/// The member's UID is only a claim, so only a token that names an existing Cluster replaces it.
/// Otherwise any token would give access to the Secrets that are propagated there.
pub(super) fn authorize_registration<'a>(
    request: &RegistrationRequest,
    token: &StoredToken,
    clusters: &'a [Value],
    hub_uid: &str,
) -> Result<Option<&'a Value>, Rejection> {
    let (name, cluster_id) = (&request.cluster_name, &request.cluster_id);
    let reject_as_conflict = |message: String| Err(Rejection::new(StatusCode::CONFLICT, message));
    if !token.cluster_name.is_empty() && token.cluster_name != *name {
        let message = format!("the token registers only cluster {}", token.cluster_name);
        return Err(Rejection::new(StatusCode::FORBIDDEN, message));
    }
    if cluster_id.is_empty() {
        return Err(Rejection::new(
            StatusCode::BAD_REQUEST,
            "clusterId must not be empty",
        ));
    }
    if cluster_id == hub_uid {
        return reject_as_conflict(
            "the kubeconfig selects the hub itself; the hub cannot be its own member".into(),
        );
    }
    let is_duplicate = |other: &&Value| other.name() != name && other["spec"]["id"] == **cluster_id;
    if let Some(other) = clusters.iter().find(is_duplicate) {
        return reject_as_conflict(format!(
            "the cluster with UID {cluster_id} is already registered as {}",
            other.name()
        ));
    }
    let Some(existing) = clusters.iter().find(|cluster| cluster.name() == name) else {
        return Ok(None);
    };
    let recorded_id = existing["spec"]["id"].as_str().unwrap_or_default();
    if token.cluster_name.is_empty() {
        reject_as_conflict(format!(
            "Cluster {name} exists; to register it again, use a token from `pennant token create \
             --cluster-name {name}`"
        ))
    } else if existing.is_deleting() {
        reject_as_conflict(format!("Cluster {name} is being deleted"))
    } else if !recorded_id.is_empty() && recorded_id != cluster_id {
        reject_as_conflict(format!(
            "the name {name} is registered for another cluster; to replace it, run `pennant unjoin \
             {name}` first"
        ))
    } else {
        Ok(Some(existing))
    }
}

/// Builds the Cluster. It is also a merge patch, in which null removes a setting of push mode.
pub(super) fn build_cluster_manifest(
    request: &RegistrationRequest,
    registration_id: &str,
) -> Result<Value, Rejection> {
    let scope = &request.access_scope;
    let mut spec = json!({
        "syncMode": "Pull",
        "id": request.cluster_id,
        "rights": {"namespaces": scope.namespaces, "kinds": scope.kinds},
    });
    let zones = Some(&request.zones).filter(|zones| !zones.is_empty());
    let topology = [
        ("provider", json!(request.provider)),
        ("region", json!(request.region)),
        ("zones", json!(zones)),
    ];
    for (field, value) in topology.into_iter().filter(|(_, value)| !value.is_null()) {
        spec[field] = value;
    }
    let mut cluster = json!({
        "apiVersion": api::CLUSTER.api_version,
        "kind": api::CLUSTER.kind,
        "metadata": {
            "name": request.cluster_name,
            "labels": request.labels,
            "annotations": {REGISTRATION_ANNOTATION: registration_id},
        },
        "spec": spec,
    });
    Cluster::from_object(&cluster)
        .map_err(|errors| Rejection::new(StatusCode::UNPROCESSABLE_ENTITY, errors.to_string()))?;
    for field in [
        "apiEndpoint",
        "secretRef",
        "impersonatorSecretRef",
        "insecureSkipTLSVerification",
        "tlsServerName",
        "proxyURL",
        "proxyHeader",
    ] {
        cluster["spec"][field] = Value::Null;
    }
    Ok(cluster)
}

#[cfg(test)]
mod tests {
    use super::*;

    const TOKEN: &str = "abcdef.0123456789abcdef";

    fn build_stored_token(cluster_name: &str) -> StoredToken {
        StoredToken {
            id: "abcdef".into(),
            hash: BootstrapToken::parse_token(TOKEN).unwrap().compute_hash(),
            expires_at: Timestamp::from_second(100).unwrap(),
            cluster_name: cluster_name.into(),
            description: String::new(),
        }
    }

    #[test]
    fn token_authenticates_only_with_its_secret_and_before_expiry() {
        let secret = build_stored_token("").to_secret();
        for (token, second, expected) in [
            (TOKEN, 99, true),
            (TOKEN, 100, false),
            ("abcdef.0123456789abcdee", 0, false),
        ] {
            let token = BootstrapToken::parse_token(token).unwrap();
            let result =
                authenticate_token(&token, &secret, Timestamp::from_second(second).unwrap());
            assert_eq!(result.is_ok(), expected, "{second}");
        }
    }

    #[test]
    fn manifest_removes_every_connection_setting_of_a_push_member() {
        let mut cluster = json!({"spec": {
            "apiEndpoint": "https://eu.example",
            "secretRef": {"namespace": "karmada-cluster", "name": "eu"},
            "proxyURL": "http://proxy.example",
            "proxyHeader": {"Proxy-Authorization": "Basic x"},
            "region": "eu",
        }});
        let request = RegistrationRequest {
            cluster_name: "eu".into(),
            cluster_id: "eu-uid".into(),
            ..RegistrationRequest::default()
        };
        json_patch::merge(
            &mut cluster,
            &build_cluster_manifest(&request, "r1").unwrap(),
        );
        let rights = json!({"namespaces": [], "kinds": []});
        assert_eq!(
            cluster["spec"],
            json!({"syncMode": "Pull", "id": "eu-uid", "region": "eu", "rights": rights})
        );
    }

    #[test]
    fn existing_cluster_is_replaced_only_with_a_token_that_names_it() {
        let clusters = [
            json!({"metadata": {"name": "eu"}, "spec": {"id": "eu-uid"}}),
            json!({"metadata": {"name": "declared"}, "spec": {}}),
        ];
        for (token_cluster, name, cluster_id, expected) in [
            ("", "edge", "edge-uid", "created"),
            ("edge", "edge", "edge-uid", "created"),
            ("eu", "eu", "eu-uid", "replaced"),
            ("declared", "declared", "edge-uid", "replaced"),
            ("", "eu", "eu-uid", "Cluster eu exists"),
            ("", "declared", "edge-uid", "Cluster declared exists"),
            ("edge", "eu", "eu-uid", "registers only cluster edge"),
            ("eu", "eu", "edge-uid", "registered for another cluster"),
            ("", "edge", "eu-uid", "already registered as eu"),
            ("", "edge", "hub-uid", "selects the hub itself"),
            ("", "edge", "", "clusterId must not be empty"),
        ] {
            let request = RegistrationRequest {
                cluster_name: name.into(),
                cluster_id: cluster_id.into(),
                ..RegistrationRequest::default()
            };
            let token = build_stored_token(token_cluster);
            let outcome = match authorize_registration(&request, &token, &clusters, "hub-uid") {
                Ok(None) => "created".to_owned(),
                Ok(Some(_)) => "replaced".to_owned(),
                Err(rejection) => rejection.message,
            };
            assert!(outcome.contains(expected), "{name} {cluster_id}: {outcome}");
        }
    }
}
