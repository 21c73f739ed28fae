/* inventory.h: the models on this machine, in ponder's places and in the Hugging Face cache. */
#ifndef PONDER_INVENTORY_H
#define PONDER_INVENTORY_H

#include "load/disk.h"

typedef enum { KEPT_BY_PONDER, IN_HF_CACHE, MADE_AS_INT4 } Origin;

typedef struct {
    char *name;   // as a user would type it
    char *model;  // OWNER/NAME; or empty, for the int4 of a folder that lies elsewhere
    char *gguf;   // its file within the repository; or empty
    char *path;   // of its folder or its file
    Origin origin;
    bool is_unfinished;
    double bytes;
} Holding;

typedef ARRAY(Holding) Inventory;

Inventory inventory_take(void);  // in the order in which a name is looked for. It uses no network
void inventory_free(Inventory *all);

#endif
