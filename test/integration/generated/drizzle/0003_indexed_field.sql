ALTER TABLE "orders" ADD COLUMN "sku" text;--> statement-breakpoint
CREATE INDEX "orders_sku" ON "orders" USING btree ("sku");