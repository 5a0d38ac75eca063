#include "devices.h"

#include <stdio.h>
#include <string.h>

#include "journal.h"
#include "loading.h"

static int (*_Atomic get_version)(int *);

bool cuda_is_initialised(void) {
    Driver driver;
    int count;
    return find_driver(&driver) && !driver.cuDeviceGetCount(&count);
}

static void describe(const Driver *driver, int device) {
    char json[512] = "{\"vendor\":\"NVIDIA\"", model[128] = "";
    uint8_t uuid[16];
    /* Under MIG only the second version gives the instance, which has an `hw.id` of its own. */
    int (*get_uuid)(uint8_t *, int) =
        driver->cuDeviceGetUuid_v2 ? driver->cuDeviceGetUuid_v2 : driver->cuDeviceGetUuid;
    if (get_uuid && !get_uuid(uuid, device)) {
        append(json, sizeof json, ",\"uuid\":\"GPU");
        for (int at = 0; at < 16; at++) {
            bool dash = !at || (at >= 4 && at <= 10 && at % 2 == 0);
            snprintf(json + strlen(json), 4, "%s%02x", dash ? "-" : "", uuid[at]);
        }
        append(json, sizeof json, "\"");
    }
    if (!driver->cuDeviceGetName(model, sizeof model - 1, device)) {
        append(json, sizeof json, ",\"model\":");
        append_quoted(json, sizeof json, model);
    }
    append(json, sizeof json, "}");
    journal_put(DEVICE_BUFFER, (Record){{TAG(RECORD_DEVICE, 0, device)}}, json, NULL, 0);
}

bool describe_devices(void) {
    Driver driver;
    int count;
    if (!find_driver(&driver) || driver.cuDeviceGetCount(&count)) return false;
    for (int device = 0; device < count; device++) describe(&driver, device);
    get_version = driver.cuDriverGetVersion;
    return true;
}

bool make_traced_call(void) {
    int version;
    return get_version && !get_version(&version);
}

static bool identify_in(void *context, void *handle, uint64_t *key) {
    uint32_t stream, device;
    if (!context || cupti->cuptiGetStreamIdEx(context, handle, 0, &stream) ||
        cupti->cuptiGetDeviceId(context, &device))
        return false;
    *key = PAIR(stream, device);
    return true;
}

bool identify_stream(void *handle, int device, uint64_t *key) {
    Driver driver;
    if (!cupti || !find_driver(&driver)) return false;
    void *context = NULL;
    bool special = (uintptr_t)handle <= LAST_SPECIAL_STREAM;
    if (special && device >= 0) {
        unsigned flags;
        int active = 0;
        /* Retaining a context that is not active would create it. */
        if (driver.cuDevicePrimaryCtxGetState(device, &flags, &active) || !active ||
            driver.cuDevicePrimaryCtxRetain(&context, device))
            return false;
        bool found = identify_in(context, handle, key);
        driver.cuDevicePrimaryCtxRelease_v2(device);
        return found;
    }
    /* The driver is asked about a stream only as a last resort: it may be capturing a graph. */
    if (!driver.cuCtxGetCurrent(&context) && identify_in(context, handle, key)) return true;
    uint32_t stream;
    return !special && !cupti->cuptiGetStreamIdEx(NULL, handle, 0, &stream) &&
           !driver.cuStreamGetCtx(handle, &context) && identify_in(context, handle, key);
}
