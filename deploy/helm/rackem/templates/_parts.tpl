{{/* What the controllers and the topology service share. Each takes (dict "root" $ "part" "controller" or "topology"). */}}

{{- define "rackem.name" -}}
{{- if gt (len .root.Release.Name) 40 }}{{ fail "the release's name can have at most 40 characters" }}{{ end -}}
{{ .root.Release.Name }}-{{ .part }}
{{- end }}

{{- define "rackem.selector" -}}
app.kubernetes.io/name: rackem
app.kubernetes.io/instance: {{ .root.Release.Name | quote }}
app.kubernetes.io/component: {{ .part }}
{{- end }}

{{- define "rackem.labels" -}}
{{ include "rackem.selector" . }}
app.kubernetes.io/version: {{ .root.Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .root.Release.Service }}
{{- end }}

{{- define "rackem.metadata" -}}
name: {{ include "rackem.name" . }}
namespace: {{ .root.Release.Namespace | quote }}
labels: {{- include "rackem.labels" . | nindent 2 }}
{{- end }}

{{/* The service account, its permissions, and discovery.toml. */}}
{{- define "rackem.supports" -}}
{{- $own := get .root.Values .part -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "rackem.metadata" . | nindent 2 }}
  annotations: {{ toJson $own.serviceAccountAnnotations }}
---
apiVersion: v1
kind: ConfigMap
metadata: {{- include "rackem.metadata" . | nindent 2 }}
data:
  discovery.toml: {{ toJson $own.discovery }}
{{- include "rackem.permissions" . }}
{{- end }}

{{- define "rackem.podMetadata" -}}
{{- $own := get .root.Values .part -}}
labels: {{- include "rackem.labels" . | nindent 2 }}
{{- /* The settings are read only at the start, so a change must make new pods. */}}
annotations: {{ merge (dict "checksum/discovery" (sha256sum $own.discovery)) $own.podAnnotations | toJson }}
{{- end }}

{{- define "rackem.pod" -}}
{{- $own := get .root.Values .part -}}
serviceAccountName: {{ include "rackem.name" . }}
automountServiceAccountToken: {{ ne (include "rackem.permissions" .) "" }}
{{- /* Kubernetes would add variables such as RACKEM_CONTROLLER_PORT. */}}
enableServiceLinks: false
imagePullSecrets:
  {{- range .root.Values.image.pullSecrets }}
  - name: {{ quote . }}
  {{- end }}
nodeSelector: {{ toJson $own.nodeSelector }}
tolerations: {{ toJson $own.tolerations }}
securityContext:
  runAsNonRoot: true
  runAsUser: 7400
  runAsGroup: 7400
  fsGroup: 7400
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
volumes:
  - name: tmp
    emptyDir: {}
  - name: settings
    projected:
      sources:
        - configMap: {name: {{ include "rackem.name" . }}}
        {{- with $own.secret }}
        - secret: {name: {{ quote . }}}
        {{- end }}
{{- end }}

{{- define "rackem.container" -}}
{{- $own := get .root.Values .part -}}
{{- $image := .root.Values.image -}}
{{- $repository := required "image.repository must name an image built from deploy/docker/Dockerfile" $image.repository -}}
image: {{ printf "%s:%s" $repository ($image.tag | default .root.Chart.AppVersion) | quote }}
imagePullPolicy: {{ $image.pullPolicy }}
workingDir: /var/lib/rackem
env: {{ toJson $own.env }}
resources: {{ toJson $own.resources }}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
volumeMounts:
  - {name: data, mountPath: /var/lib/rackem}
  - {name: settings, mountPath: /etc/rackem, readOnly: true}
  - {name: tmp, mountPath: /tmp}
{{- end }}

{{- define "rackem.claim" -}}
{{- $storage := (get .root.Values .part).storage -}}
- metadata:
    name: data
  spec:
    accessModes: [ReadWriteOnce]
    {{- with $storage.className }}
    storageClassName: {{ quote . }}
    {{- end }}
    resources:
      requests: {storage: {{ quote $storage.size }}}
{{- end }}
