# All proxies write to one folder, so the copies outlive any pod. To restore them, with a login that
# may run RESTORE:
#
#   kubectl exec deployment/respguard -- respguard restore /var/lib/respguard/undo --since 10m \
#     --upstream redis://admin:PASSWORD@redis:6379
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: respguard-undo
spec:
  accessModes: [ReadWriteMany]
  # A class whose file system supports flock, such as NFS version 4.
  # storageClassName: nfs
  resources:
    requests:
      # More than max_size under [undo].
      storage: 2Gi
