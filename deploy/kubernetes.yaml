# kubectl create secret generic longstride --from-literal=api-key=...
apiVersion: apps/v1
kind: Deployment
metadata:
  name: longstride
spec:
  selector:
    matchLabels: {app: longstride}
  template:
    metadata:
      labels: {app: longstride}
    spec:
      terminationGracePeriodSeconds: 300  # for open requests to finish
      enableServiceLinks: false
      securityContext: {runAsNonRoot: true, fsGroup: 10001}
      containers:
        - name: server
          image: longstride:cuda  # your registry's copy
          args: [serve, HuggingFaceTB/SmolLM2-135M-Instruct, --host, 0.0.0.0, --log-format, json]
          env:
            - name: LONGSTRIDE_API_KEY
              valueFrom:
                secretKeyRef: {name: longstride, key: api-key}
          ports:
            - {name: http, containerPort: 30000}
          resources:
            limits: {nvidia.com/gpu: 1}
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /liveness, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          lifecycle:
            preStop:  # the Service stops sending requests before the server starts to refuse them
              exec: {command: [sleep, "5"]}
          volumeMounts:
            - {name: data, mountPath: /data}
      volumes:
        - {name: data, emptyDir: {}}  # a persistent volume saves the download at each start
---
apiVersion: v1
kind: Service
metadata:
  name: longstride
spec:
  selector: {app: longstride}
  ports:
    - {name: http, port: 30000, targetPort: http}
