//! Derives the RBAC attributes of a request, as an API server's `RequestInfo` does.
//!
//! The member receives a path and query that are encoded again from the parsed form, so it cannot
//! read them differently from the authorizer.

use std::fmt;

use http::{HeaderMap, Method, header};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use serde_json::{Value, json};

use crate::api::KnownResource;
use crate::api::object::get_api_group;

const ESCAPED_SEGMENT_BYTES: &AsciiSet = &NON_ALPHANUMERIC
    .remove(b'-')
    .remove(b'.')
    .remove(b'_')
    .remove(b':');
const MAX_TARGET_BYTES: usize = 64 << 10;
const RBAC_GROUP: &str = "rbac.authorization.k8s.io";

/// A request that the gateway does not forward, whoever sends it.
#[derive(Debug, PartialEq, thiserror::Error)]
pub(super) enum RequestError {
    #[error("the path and query exceed {} KiB", MAX_TARGET_BYTES >> 10)]
    TooLong,
    #[error(
        "invalid path segment {0:?}: it must not be empty, \".\" or \"..\", or contain a slash, \
         a backslash, a percent sign or a control character"
    )]
    Segment(String),
    #[error("the method {0} is not supported for this path")]
    Method(Method),
    #[error("the deprecated path prefix /{0}/ is not supported")]
    LegacyVerb(String),
}

/// A decoded path and query.
#[derive(Debug)]
pub(super) struct RequestTarget {
    pub(super) segments: Vec<String>,
    has_trailing_slash: bool,
    parameters: Vec<(String, String)>,
}

impl RequestTarget {
    pub(super) fn from_uri(uri: &http::Uri) -> Result<Self, RequestError> {
        let query = uri.query().unwrap_or_default();
        if uri.path().len() + query.len() > MAX_TARGET_BYTES {
            return Err(RequestError::TooLong);
        }
        let path = uri.path().strip_prefix('/').unwrap_or(uri.path());
        let decode_segment = |encoded: &str| {
            let is_forbidden =
                |character: char| character.is_control() || "/\\%".contains(character);
            let decoded = percent_decode_str(encoded).decode_utf8().ok();
            decoded
                .filter(|text| !matches!(&**text, "" | "." | "..") && !text.contains(is_forbidden))
                .map(String::from)
                .ok_or_else(|| RequestError::Segment(encoded.to_owned()))
        };
        Ok(Self {
            segments: (path.split_terminator('/').map(decode_segment)).collect::<Result<_, _>>()?,
            has_trailing_slash: path.ends_with('/'),
            parameters: form_urlencoded::parse(query.as_bytes())
                .into_owned()
                .collect(),
        })
    }

    /// Removes and returns the first segment.
    pub(super) fn pop_first_segment(&mut self) -> Option<String> {
        (!self.segments.is_empty()).then(|| self.segments.remove(0))
    }

    pub(super) fn encode_path_and_query(&self) -> String {
        let mut target = String::new();
        for segment in &self.segments {
            target.push('/');
            target.extend(utf8_percent_encode(segment, ESCAPED_SEGMENT_BYTES));
        }
        if self.has_trailing_slash || self.segments.is_empty() {
            target.push('/');
        }
        if !self.parameters.is_empty() {
            let mut query = form_urlencoded::Serializer::new(String::new());
            target.push('?');
            target.push_str(&query.extend_pairs(&self.parameters).finish());
        }
        target
    }

    /// An API server uses the first value of a repeated parameter.
    pub(super) fn get_parameter(&self, name: &str) -> Option<&str> {
        let parameter = self.parameters.iter().find(|(key, _)| key == name);
        parameter.map(|(_, value)| value.as_str())
    }

    /// The name in a field selector that consists of `metadata.name=NAME`.
    fn get_selected_name(&self) -> Option<&str> {
        let name = self
            .get_parameter("fieldSelector")?
            .strip_prefix("metadata.name=")?;
        (!name.contains([',', '=', '!', '\\', '/', '%'])).then_some(name)
    }
}

/// An operation on an API resource. An empty `namespace` means all, or a cluster-scoped resource.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct ResourceAttributes {
    pub(super) verb: &'static str,
    pub(super) group: String,
    pub(super) resource: String,
    pub(super) subresource: String,
    pub(super) namespace: String,
    pub(super) name: String,
}

impl ResourceAttributes {
    pub(super) fn new(verb: &'static str, resource: KnownResource, namespace: &str) -> Self {
        Self {
            verb,
            group: get_api_group(resource.api_version).to_owned(),
            resource: resource.plural.to_owned(),
            namespace: namespace.to_owned(),
            ..Self::default()
        }
    }

    pub(super) fn is_resource(&self, resource: KnownResource) -> bool {
        self.group == get_api_group(resource.api_version) && self.resource == resource.plural
    }
}

/// The subject of an authorization decision.
#[derive(Clone, Debug, PartialEq)]
pub(super) enum RequestAttributes {
    Resource(ResourceAttributes),
    /// A GET of a path such as `/version` or `/apis/apps/v1`.
    NonResource(String),
}

impl RequestAttributes {
    pub(super) fn from_request(
        method: &Method,
        target: &RequestTarget,
    ) -> Result<Self, RequestError> {
        let segments: Vec<&str> = target.segments.iter().map(String::as_str).collect();
        let (group, path) = match &segments[..] {
            ["api", _, path @ ..] if !path.is_empty() => ("", path),
            ["apis", group, _, path @ ..] if !path.is_empty() => (*group, path),
            _ if method == Method::GET => {
                return Ok(Self::NonResource(format!("/{}", segments.join("/"))));
            }
            _ => return Err(RequestError::Method(method.clone())),
        };
        let (namespace, path) = match path {
            [prefix @ ("watch" | "proxy"), ..] => {
                return Err(RequestError::LegacyVerb((*prefix).to_owned()));
            }
            ["namespaces", name] | ["namespaces", name, "status" | "finalize", ..] => (*name, path),
            ["namespaces", name, path @ ..] => (*name, path),
            _ => ("", path),
        };
        let [resource, mut name, subresource] =
            std::array::from_fn(|index| path.get(index).copied().unwrap_or_default());
        // A WebSocket starts with a GET, which must not need less than the POST of SPDY does.
        let is_pod_stream = (group, resource) == ("", "pods")
            && matches!(subresource, "exec" | "attach" | "portforward");
        let verb = match *method {
            Method::GET | Method::POST if is_pod_stream => "create",
            Method::GET | Method::HEAD if name.is_empty() => {
                name = target.get_selected_name().unwrap_or_default();
                match target.get_parameter("watch") {
                    Some(value) if value != "0" && !value.eq_ignore_ascii_case("false") => "watch",
                    _ => "list",
                }
            }
            _ if is_pod_stream => return Err(RequestError::Method(method.clone())),
            Method::GET | Method::HEAD => "get",
            Method::POST => "create",
            Method::PUT => "update",
            Method::PATCH => "patch",
            Method::DELETE if name.is_empty() => "deletecollection",
            Method::DELETE => "delete",
            _ => return Err(RequestError::Method(method.clone())),
        };
        Ok(Self::Resource(ResourceAttributes {
            verb,
            group: group.to_owned(),
            resource: resource.to_owned(),
            subresource: subresource.to_owned(),
            namespace: namespace.to_owned(),
            name: name.to_owned(),
        }))
    }

    /// Whether the request asks about its own caller. A member would describe the hub's account.
    pub(super) fn is_self_review(&self) -> bool {
        matches!(self, Self::Resource(attributes)
            if matches!(&*attributes.group, "authorization.k8s.io" | "authentication.k8s.io")
                && attributes.resource.starts_with("selfsubject"))
    }

    /// The permissions that the caller needs on the hub.
    ///
    /// A member checks a written role or binding against the hub's account, which may grant
    /// anything. The caller must therefore be exempt from that check too.
    /// Likewise, an update or a server-side apply can create a missing object.
    pub(super) fn list_required_permissions(&self, headers: &HeaderMap) -> Vec<Self> {
        let mut permissions = vec![self.clone()];
        let is_apply = (headers.get_all(header::CONTENT_TYPE).iter()).any(|value| {
            String::from_utf8_lossy(value.as_bytes())
                .to_lowercase()
                .contains("apply-patch")
        });
        if let Self::Resource(attributes) = self
            && attributes.subresource.is_empty()
            && (attributes.verb == "update" || (attributes.verb == "patch" && is_apply))
        {
            permissions.push(Self::Resource(ResourceAttributes {
                verb: "create",
                ..attributes.clone()
            }));
        }
        if let Self::Resource(attributes) = self
            && attributes.group == RBAC_GROUP
            && matches!(attributes.verb, "create" | "update" | "patch")
        {
            let (verb, resource) = match attributes.resource.as_str() {
                resource @ ("roles" | "clusterroles") => ("escalate", resource),
                _ => ("bind", "clusterroles"),
            };
            permissions.push(Self::Resource(ResourceAttributes {
                verb,
                resource: resource.to_owned(),
                name: String::new(),
                ..attributes.clone()
            }));
        }
        permissions
    }

    /// Builds the part of a SubjectAccessReview's spec that describes the request.
    pub(super) fn to_review_spec(&self) -> Value {
        match self {
            Self::NonResource(path) => {
                json!({"nonResourceAttributes": {"verb": "get", "path": path}})
            }
            Self::Resource(attributes) => json!({"resourceAttributes": {
                "verb": attributes.verb,
                "group": attributes.group,
                "resource": attributes.resource,
                "subresource": attributes.subresource,
                "namespace": attributes.namespace,
                "name": attributes.name,
            }}),
        }
    }
}

/// Formats a verb phrase, as in `get pods/log web in namespace shop`.
impl fmt::Display for RequestAttributes {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let attributes = match self {
            Self::NonResource(path) => return write!(formatter, "get {path}"),
            Self::Resource(attributes) => attributes,
        };
        write!(formatter, "{} {}", attributes.verb, attributes.resource)?;
        for (prefix, value) in [
            (".", &attributes.group),
            ("/", &attributes.subresource),
            (" ", &attributes.name),
            (" in namespace ", &attributes.namespace),
        ] {
            if !value.is_empty() {
                write!(formatter, "{prefix}{}", value.escape_debug())?;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse_request(line: &str) -> Result<RequestAttributes, RequestError> {
        let (method, target) = line.split_once(' ').unwrap();
        let target = RequestTarget::from_uri(&target.parse().unwrap())?;
        RequestAttributes::from_request(&method.parse().unwrap(), &target)
    }

    #[test]
    fn required_permissions_follow_method_path_and_query() {
        let cases = "\
GET /version => get /version
GET /apis/apps/v1 => get /apis/apps/v1
GET /api/v1/pods => list pods
GET /api/v1/namespaces => list namespaces
GET /api/v1/namespaces/a => get namespaces a in namespace a
PUT /api/v1/namespaces/a/finalize => update namespaces/finalize a in namespace a
GET /api/v1/namespaces/a/pods/ => list pods in namespace a
GET /api/v1/namespaces/a/%73ecrets/x => get secrets x in namespace a
GET /api/v1/pods?watch => watch pods
GET /api/v1/pods?w%61tch=no => watch pods
GET /api/v1/pods?watch=FALSE&watch=true => list pods
GET /api/v1/pods?fieldSelector=metadata.name%3Dweb => list pods web
GET /api/v1/pods?fieldSelector=metadata.name!%3Dweb => list pods
GET /api/v1/pods?fieldSelector=metadata.name%3Dweb,a%3Db => list pods
DELETE /api/v1/pods?fieldSelector=metadata.name%3Dweb => deletecollection pods
GET /api/v1/namespaces/a/pods/web/log => get pods/log web in namespace a
GET /api/v1/namespaces/a/pods/web/exec?command=sh => create pods/exec web in namespace a
GET /api/v1/namespaces/a/pods/web/portforward => create pods/portforward web in namespace a
PUT /api/v1/namespaces/a/services/b => update services b in namespace a; create services b in namespace a
GET /api/v1/nodes/n/proxy/pods => get nodes/proxy n
PATCH /apis/apps/v1/namespaces/a/deployments/web/scale => patch deployments.apps/scale web in namespace a
POST /apis/rbac.authorization.k8s.io/v1/clusterroles => create clusterroles.rbac.authorization.k8s.io; escalate clusterroles.rbac.authorization.k8s.io
PATCH /apis/rbac.authorization.k8s.io/v1/namespaces/a/rolebindings/b => patch rolebindings.rbac.authorization.k8s.io b in namespace a; bind clusterroles.rbac.authorization.k8s.io in namespace a";
        for case in cases.lines() {
            let (request, expected) = case.split_once(" => ").unwrap();
            let permissions = parse_request(request)
                .unwrap()
                .list_required_permissions(&HeaderMap::new());
            let actual: Vec<_> = permissions.iter().map(ToString::to_string).collect();
            assert_eq!(actual.join("; "), expected, "{request}");
        }
    }

    #[test]
    fn only_an_apply_patch_also_requires_create() {
        let attributes = parse_request("PATCH /api/v1/namespaces/a/pods/web").unwrap();
        for (content_type, expected_count) in [
            ("application/apply-patch+yaml", 2),
            ("application/merge-patch+json", 1),
        ] {
            let headers =
                HeaderMap::from_iter([(header::CONTENT_TYPE, content_type.parse().unwrap())]);
            assert_eq!(
                attributes.list_required_permissions(&headers).len(),
                expected_count
            );
        }
    }

    #[test]
    fn ambiguous_requests_are_rejected() {
        for segment in [
            "..", ".", "", "%2e%2E", "a%2Fb", "a%5Cb", "%252e", "a%0A", "%ff",
        ] {
            assert_eq!(
                parse_request(&format!("GET /api/v1/namespaces/a/pods/{segment}/b")),
                Err(RequestError::Segment(segment.to_owned()))
            );
        }
        assert_eq!(
            parse_request("GET /api/v1/watch/namespaces/a/secrets"),
            Err(RequestError::LegacyVerb("watch".into()))
        );
        for request in [
            "POST /version",
            "OPTIONS /api/v1/pods",
            "HEAD /api/v1/namespaces/a/pods/web/exec",
        ] {
            assert!(matches!(
                parse_request(request),
                Err(RequestError::Method(_))
            ));
        }
    }

    #[test]
    fn forwarded_target_escapes_what_a_member_could_parse_differently() {
        let uri = "/api/v1/a%3Fb/system:c/?watch=0;x&a=%zz&b=c+d"
            .parse()
            .unwrap();
        assert_eq!(
            RequestTarget::from_uri(&uri)
                .unwrap()
                .encode_path_and_query(),
            "/api/v1/a%3Fb/system:c/?watch=0%3Bx&a=%25zz&b=c+d"
        );
    }
}
