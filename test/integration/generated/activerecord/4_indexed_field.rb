class IndexedField < ActiveRecord::Migration[6.1]
  def change
    add_column :orders, :sku, :string
    add_index :orders, :sku
  end
end
